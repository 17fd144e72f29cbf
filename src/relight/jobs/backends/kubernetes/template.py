"""Reads `--pod-template`, lays one part of a manifest over another, and prints manifests."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from relight.jobs.backends.kubernetes.kubectl import Resource
from relight.util.errors import CommandError, explain_os_error, reason
from relight.util.files import display_path

CONTAINER = "relight"
_CONTAINER_LISTS = ("containers", "initContainers")
# What makes two items of a list the same item.
_KEYS = {"containers": "name", "volumes": "name", "env": "name", "volumeMounts": "mountPath"}
# kubectl reads more words as numbers or truth values than PyYAML does, such as 1e3 and y.
_PLAIN = r"(?![yYnN]$)(?:[A-Za-z_/]|--)[\w./=-]*"


def read_template(file: str) -> Resource:
    """Return the `metadata` and `spec` of a Pod or a PodTemplate. Its first container is the one that trains."""
    import yaml

    where = display_path(file)
    try:
        with explain_os_error(f"cannot read {where}"):
            content = json.loads(json.dumps(yaml.safe_load(Path(file).read_bytes()), default=str))
    except (yaml.YAMLError, ValueError, TypeError) as error:
        line = f", at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise CommandError(
            f"{where} is not valid YAML{line}: {getattr(error, 'problem', None) or reason(error)}"
        ) from None
    if isinstance(content, dict) and content.get("kind") == "PodTemplate":
        content = content.get("template")
    if not _is_pod(content):
        raise CommandError(f"{where} is not a pod's template, which has `metadata` and `spec` as a Pod does")
    spec = content.get("spec", {})
    for container in spec.get("containers", [])[:1]:
        container["name"] = CONTAINER
    spec.pop("hostname", None)  # Each pod has its own.
    metadata = {key: value for key, value in content.get("metadata", {}).items() if key in ("labels", "annotations")}
    return {"metadata": metadata, "spec": spec}


def variables_in(template: Resource) -> list[Resource]:
    """Return the entries under `env` of all the template's containers."""
    return [entry for container in _containers_in(template.get("spec", {})) for entry in container.get("env", [])]


def merged(below: Any, above: Any, field: str = "") -> Any:
    """Return `below` with what `above` sets. Lists of containers, volumes, mounts and variables are joined."""
    if isinstance(below, dict) and isinstance(above, dict):
        return below | {name: merged(below.get(name), value, name) for name, value in above.items()}
    if isinstance(below, list) and field == "envFrom":
        return above + below  # The last source of a variable counts, and that is to be the user's.
    if isinstance(below, list) and (key := _KEYS.get(field)):
        items = {item[key]: item for item in below}
        return list((items | {item[key]: merged(items.get(item[key]), item) for item in above}).values())
    return above


def as_yaml(resources: Sequence[Resource]) -> str:
    import yaml

    class Dumper(yaml.SafeDumper):
        """Quotes every string that kubectl might take for something else."""

    def represent(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
        return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if re.fullmatch(_PLAIN, text) else '"')

    Dumper.add_representer(str, represent)
    return yaml.dump_all(json.loads(json.dumps(resources)), Dumper=Dumper, sort_keys=False, width=1 << 30)


def _containers_in(spec: Resource) -> list[Resource]:
    return [container for kind in _CONTAINER_LISTS for container in spec.get(kind, [])]


def _is_pod(content: Any) -> bool:
    """Check as much of the shape as relight relies on. The cluster checks the rest."""
    if not isinstance(content, dict) or content.get("kind", "Pod") != "Pod":
        return False
    if content.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}:
        return False
    spec = content.get("spec", {})
    if not (isinstance(spec, dict) and isinstance(content.get("metadata", {}), dict)):
        return False
    if not all(isinstance(spec.get(kind, []), list) for kind in _CONTAINER_LISTS):
        return False
    containers = _containers_in(spec)
    if not all(isinstance(each, dict) for each in containers):
        return False
    lists = [(spec.get("containers", [])[1:], "name"), (spec.get("volumes", []), "name")]
    lists += [(each.get(field, []), _KEYS[field]) for each in containers for field in ("env", "volumeMounts")]
    return all(
        isinstance(items, list) and all(isinstance(item, dict) and isinstance(item.get(key), str) for item in items)
        for items, key in lists
    )
