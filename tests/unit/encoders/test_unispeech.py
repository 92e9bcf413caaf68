"""Audio decoding, the UniSpeech network and its training."""

import io
import shutil

import numpy as np
import pytest
import soundfile
import torch
import transformers
from support.cli import run_cli
from support.tiny_models import update_json

import spann
from spann.encoders import load
from spann.encoders.hub import ModelFiles
from spann.encoders.unispeech import network
from spann.encoders.unispeech.audio import SAMPLE_RATE, decode_audio
from spann.encoders.unispeech.wav2vec import read_wav2vec
from spann.training import train_unispeech

PITCHES = {"a": 400, "b": 1200, "c": 2800}


WORDS = ("abc", "cba", "bac", "acb")


def synthesize_word(word, seed=0, rate=SAMPLE_RATE):
    """Return one tone per letter of `word`. Mean pooling cannot distinguish their order."""
    lengths = np.random.default_rng(seed).integers(4, 10, len(word))
    tones = (
        np.sin(2 * np.pi * PITCHES[letter] * np.arange(rate * frames // 50) / rate)
        for letter, frames in zip(word, lengths, strict=True)
    )
    return 0.5 * np.concatenate([*tones])


def to_audio_bytes(samples, rate=SAMPLE_RATE, audio_format="WAV", subtype=None):
    soundfile.write(buffer := io.BytesIO(), samples, rate, subtype, format=audio_format)
    return buffer.getvalue()


def test_frozen_layers_match_transformers(tiny_models):
    directory, rng = tiny_models.make_model("wav2vec2"), np.random.default_rng(0)
    clips = [rng.normal(size=length).astype(np.float32) for length in (9000, 8000, 1700)]
    reference = transformers.AutoModel.from_pretrained(directory)
    for clip, actual in zip(
        clips, read_wav2vec(ModelFiles(str(directory), None))(clips), strict=True
    ):
        normalized = torch.tensor((clip - clip.mean()) / clip.std())[None]
        expected = reference(normalized, output_hidden_states=True).hidden_states[2][0]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_feature_extractor_options_are_applied_or_rejected(tiny_models, tmp_path):
    directory = shutil.copytree(tiny_models.make_model("wav2vec2"), tmp_path / "model")
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(directory)
    clip = np.random.default_rng(0).normal(0.3, 0.1, 4000).astype(np.float32)
    reference = transformers.AutoModel.from_pretrained(directory)
    expected = reference(torch.tensor(clip)[None], output_hidden_states=True).hidden_states[2][0]
    actual = load(directory).network.base.cpu()([clip])[0]
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert load(directory).settings == {"features": ["do_normalize"]}
    for file_name, key, value in (
        ("preprocessor_config.json", "sampling_rate", 8000),
        ("config.json", "hidden_act", "relu"),
    ):
        update_json(directory / file_name, **{key: value})
        with pytest.raises(spann.UnsupportedError, match=key):
            load(directory)


@pytest.mark.parametrize(
    ("audio_format", "subtype", "rate", "channels"),
    [
        ("WAV", "PCM_U8", 8000, 1),
        ("WAV", "FLOAT", 96_000, 6),
        ("FLAC", "PCM_24", 22_050, 2),
        ("MP3", None, 44_100, 2),
    ],
)
def test_audio_decodes_the_same_from_any_format(audio_format, subtype, rate, channels):
    samples = np.pad(synthesize_word("abc", rate=rate), rate // 2)[:, None].repeat(channels, 1)
    actual = decode_audio(to_audio_bytes(samples, rate, audio_format, subtype))
    expected = synthesize_word("abc")
    assert 0 <= len(actual) - len(expected) < SAMPLE_RATE // 8
    correlation = np.correlate(actual, expected).max()
    assert correlation / np.linalg.norm(actual) / np.linalg.norm(expected) > 0.95


def test_decoding_handles_noise_dc_offset_and_an_inverted_channel():
    word = synthesize_word("abc", rate=8000)
    padded = np.pad(word, 8000)
    noisy = padded + np.random.default_rng(0).normal(scale=0.01, size=len(padded))
    for samples in (noisy, padded + 0.02, np.column_stack([padded, -padded])):
        actual = decode_audio(to_audio_bytes(samples, 8000))
        assert 0 <= len(actual) - 2 * len(word) < SAMPLE_RATE // 10
        assert actual.std() > 0.4


def test_silence_encodes_to_zero_and_only_queries_have_a_length_limit(tiny_models):
    clips = [
        np.zeros(500),
        synthesize_word("a")[:9],
        np.resize(synthesize_word("abc"), 61 * SAMPLE_RATE),
    ]
    encoder, files = load(tiny_models.make_model("wav2vec2")), list(map(to_audio_bytes, clips))
    norms = np.linalg.norm(encoder.encode_documents(files), axis=1)
    np.testing.assert_allclose(norms, [0, 1, 1], atol=1e-5)
    with pytest.raises(spann.UnreadableError, match="at most 60 seconds"):
        encoder.encode_queries(files)


def test_quantizer_selects_one_entry_per_codebook_and_is_differentiable():
    torch.manual_seed(0)
    quantizer, frames = network.Quantizer(8), torch.randn(500, 8)
    vectors, codes, diversity_loss = quantizer(frames, 1.0)
    codebooks = quantizer.codebooks
    entries = [codebooks[0, codes % network.CODES], codebooks[1, codes // network.CODES]]
    torch.testing.assert_close(vectors, quantizer.out(torch.cat(entries, 1)), atol=1e-5, rtol=0)
    vectors.square().sum().backward()
    assert quantizer.choice.weight.grad.abs().sum() > 0
    assert diversity_loss < 0.3 < 0.8 < quantizer(frames[:1].expand(500, -1), 1.0)[2]


def test_contrastive_loss_is_cross_entropy_over_other_codes():
    torch.manual_seed(0)
    context, quantized = torch.randn(2, 2, 5, 4)
    codes, frame_mask = torch.tensor([[0, 1, 1, 2, 3]] * 2), torch.tensor([[1, 1, 1, 1, 0]] * 2) > 0
    (is_masked := torch.zeros_like(frame_mask))[1, 1] = True
    scores = torch.cosine_similarity(context[1, 1], quantized[1, [1, 0, 3]]) / 0.1
    actual = network.compute_contrastive_loss(context, quantized, codes, is_masked, frame_mask)
    torch.testing.assert_close(actual, -scores.log_softmax(0)[0])


def test_half_of_the_frames_are_replaced_so_ctc_trains_the_codebooks(monkeypatch):
    torch.manual_seed(0)
    mixed = network.replace_frames(torch.zeros(4, 500, 3), torch.ones(4, 500, 3))
    assert (mixed == mixed[..., :1]).all()
    assert 0.45 < mixed.mean() < 0.55
    monkeypatch.setattr(network, "compute_contrastive_loss", lambda *_: 0)
    model = network.ContextNetwork(8, 3)
    model.compute_joint_loss(
        torch.randn(2, 9, 8), torch.ones(2, 9, dtype=bool), [[1, 2]], 1.0
    ).backward()
    assert model.quantiser.codebooks.grad.abs().sum() > 0


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    directory, lines = tmp_path_factory.mktemp("speech"), ["File,Transcript\n"]
    for number in range(80):
        word = WORDS[number % 4]
        (directory / f"{number}.WAV").write_bytes(to_audio_bytes(synthesize_word(word, number)))
        lines.append(f"{number}.WAV,{f'{word.title()}.' if number < 60 else ''}\n")
    (directory / "transcripts.csv").write_text("".join(lines))
    return directory


def test_training_learns_the_order_of_tones(tiny_models, recordings, tmp_path, monkeypatch):
    monkeypatch.setattr(network, "DIM", 64)
    options = {"base": str(tiny_models.make_model("wav2vec2")), "steps": 100, "keep_joint": True}
    report = train_unispeech(recordings / "transcripts.csv", model := tmp_path / "model", **options)
    frozen_score, *trained_scores = (
        report.scores(system)["nDCG@10"].mean()
        for system in ("frozen wav2vec2 layer", "CTC alone", "UniSpeech objective")
    )
    assert frozen_score + 0.1 < min(trained_scores)
    with spann.Index.build(
        tmp_path / "index", recordings / "transcripts.csv", file="file", encoder=model
    ) as index:
        hits = index.search(to_audio_bytes(synthesize_word("cba", 99, 48_000), 48_000, "FLAC"), 5)
        assert [id_ % 4 for id_ in hits.ids] == [1] * 5
        assert hits.payloads[0]["file"] == f"{hits.ids[0]}.WAV"


def test_invalid_file_or_word_is_reported_and_nothing_is_written(tiny_models, recordings, tmp_path):
    (audio_directory := tmp_path / "sounds").mkdir()
    (audio_directory / "good.wav").write_bytes(to_audio_bytes(synthesize_word("a")))
    (audio_directory / "bad.mp3").write_bytes(b"<html>")
    with pytest.raises(spann.InvalidInputError, match=r"bad\.mp3: expected WAV, FLAC, MP3"):
        spann.Index.build(
            tmp_path / "index", audio_directory, encoder=tiny_models.make_model("wav2vec2")
        )
    (lexicon := audio_directory / "lexicon.txt").write_text("ABC  A1 B C\nCBA C B A\nbac\tB A C\n")
    command = [
        "train",
        "unispeech",
        str(recordings / "transcripts.csv"),
        f"--out={tmp_path / 'model'}",
    ]
    assert "lexicon lacks 'acb'" in run_cli(*command, f"--lexicon={lexicon}", exit_code=1).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["sounds"]
