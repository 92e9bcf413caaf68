"""The image encoder, against transformers."""

import shutil

import numpy as np
import pytest
from PIL import Image
from support.images import make_image, to_image_bytes
from support.tiny_models import update_json

import spann
from spann.encoders import load
from spann.encoders.hub import ModelFiles


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("dinov2", {}),
        ("dinov2", {"size": 40, "crop_size": 32}),
        ("dinov2", {"size": {"height": 40, "width": 50}}),
        ("dinov2", {"size": {"height": 40, "width": 40}, "do_center_crop": False}),
        ("dinov2", {"size": {"shortest_edge": 27}}),
        ("dinov2", {"image_mean": None, "image_std": None, "resample": None}),
        ("vit", {}),
        ("vit", {"crop_size": 16}),
        ("vit", {"do_normalize": False, "rescale_factor": 0.01}),
        ("vit", {"do_rescale": False}),
    ],
)
def test_image_vectors_match_transformers(tiny_models, tmp_path, family, options):
    import transformers

    directory = shutil.copytree(tiny_models.make_model(family), tmp_path / "model")
    update_json(directory / "preprocessor_config.json", **options)
    if options:
        update_json(directory / "config.json", layer_norm_eps=None)
    images = [make_image(0), make_image(1, (41, 90))]
    processor = "Bit" if family == "dinov2" else "ViT"
    preprocess = getattr(transformers, f"{processor}ImageProcessorPil").from_pretrained(directory)
    states = transformers.AutoModel.from_pretrained(directory)(
        **preprocess(images, return_tensors="pt")
    )
    actual = load(directory).encode_documents(list(map(to_image_bytes, images)))
    np.testing.assert_allclose(actual, states.last_hidden_state[:, 0].detach(), atol=2e-4)
    assert ("features" in load(directory).settings) == bool(options)


def test_unsupported_preprocessing_is_rejected_unless_an_index_uses_it(tiny_models, tmp_path):
    original = load(tiny_models.make_model("dinov2"))
    images = [to_image_bytes(make_image(0))]
    for key, value in (
        ("do_resize", False),
        ("do_center_crop", False),
        ("crop_pct", 0.9),
        ("image_processor_type", "ConvNextImageProcessor"),
    ):
        directory = shutil.copytree(original.model, tmp_path / key)
        update_json(directory / "preprocessor_config.json", do_normalize=False, **{key: value})
        with pytest.raises(spann.UnsupportedError, match=key):
            load(directory)
        recorded = type(original)(str(directory), ModelFiles(str(directory), None).revision)
        np.testing.assert_array_equal(
            recorded.encode_documents(images), original.encode_documents(images)
        )


def test_image_modules_match_sentence_transformers(tiny_models, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    transformer = modules.Transformer(str(tiny_models.make_model("dinov2")))
    layers = [transformer, modules.Pooling(32, "mean"), modules.Dense(32, 8)]
    reference = SentenceTransformer(modules=layers, device="cpu")
    reference.save(str(tmp_path), create_model_card=False)
    encoder, expected = load(tmp_path), reference.encode([make_image(0)])
    actual = encoder.encode_documents([to_image_bytes(make_image(0))])
    np.testing.assert_allclose(actual, expected, atol=2e-4)
    assert encoder.dim == 8


def test_decoding_handles_exif_rotation_bit_depth_and_alpha(tiny_models):
    image, grayscale, rotation_exif = make_image(0), make_image(0).convert("L"), Image.Exif()
    rotation_exif[0x0112] = 6
    grayscale_16_bit = Image.fromarray(np.asarray(grayscale).astype(np.uint16) * 257)
    pairs = [
        (to_image_bytes(image), to_image_bytes(image.rotate(90, expand=True), exif=rotation_exif)),
        (to_image_bytes(grayscale), to_image_bytes(grayscale_16_bit)),
        (
            to_image_bytes(Image.new("RGB", (9, 9), "white")),
            to_image_bytes(Image.new("RGBA", (9, 9))),
        ),
    ]
    for pair in pairs:
        np.testing.assert_allclose(
            *load(tiny_models.make_model("dinov2")).encode_documents(pair), atol=1e-5
        )


def test_image_directory_is_searchable_by_example(tiny_models, tmp_path):
    (directory := tmp_path / "photos" / "2024").mkdir(parents=True)
    for seed in range(6):
        make_image(seed).save(directory / f"{seed}.PNG")
    for ignored_name in ("._0.PNG", "Thumbs.db"):
        (directory / ignored_name).write_bytes(b"junk")
    with spann.Index.build(
        tmp_path / "index", directory.parent, encoder=tiny_models.make_model("dinov2")
    ) as index:
        for example in (
            directory / "3.PNG",
            str(directory / "3.PNG"),
            make_image(3),
            to_image_bytes(make_image(3), "JPEG"),
        ):
            assert index.search(example, 1).ids == ["2024/3.PNG"]
        (directory / "partial.png").write_bytes(to_image_bytes(make_image(9))[:200])
        (table := tmp_path / "photos" / "new.csv").write_text(
            "id,image\na,2024\\1.PNG\nb,2024/partial.png"
        )
        with pytest.raises(
            spann.InvalidInputError, match=r"partial\.png, for row 3 of .*truncated"
        ):
            index.upsert_files(table)
        assert len(index) == 6
        make_image(9).save(directory / "partial.png")
        index.upsert_files(table)
        assert index.search(make_image(9), 1).payloads == [{"image": "2024/partial.png"}]
