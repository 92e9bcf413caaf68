"""The Docker Compose and Kubernetes manifests."""

import kubernetes_validate
import yaml
from spann.server.settings import ServerSettings
from support.paths import REPOSITORY_ROOT

from spann.cli.commands.serve import serve

DOCKER_DIRECTORY = REPOSITORY_ROOT / "docker"


def test_manifests_are_valid_and_their_commands_parse():
    compose = yaml.safe_load((DOCKER_DIRECTORY / "compose.cluster.yaml").read_text())
    commands = [service["command"] for service in compose["services"].values()]
    for manifest in yaml.safe_load_all((DOCKER_DIRECTORY / "kubernetes.yaml").read_text()):
        kubernetes_validate.validate(manifest, "1.33", strict=True)
        pod = manifest["spec"].get("template", {}).get("spec", {})
        commands += [container["args"] for container in pod.get("containers", ())]
        assert all(
            c["securityContext"]["readOnlyRootFilesystem"] for c in pod.get("containers", ())
        )
    assert len(commands) == 8 and all(s["read_only"] for s in compose["services"].values())
    for command in commands:
        parameters = serve.make_context("serve", command[1:]).params
        parameters |= {"cluster_key": "a", "api_key": "b"}
        ServerSettings.parse(
            **{name: value for name, value in parameters.items() if value is not None}
        )
