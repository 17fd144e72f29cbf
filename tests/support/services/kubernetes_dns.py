"""Stands in for CoreDNS inside the test cluster: answers for `POD.SERVICE.NAMESPACE.svc.cluster.local`."""

import json
import socket
import struct
import subprocess

_HEADER_BYTES, _TYPE_A = 12, 1
_FOUND, _NO_SUCH_NAME = 0x8580, 0x8583


def addresses():
    """Return the address of each pod that a headless service publishes, by its name."""
    found = json.loads(subprocess.check_output(["kubectl", "get", "pods,services", "-A", "-o", "json"]))["items"]
    services = [each for each in found if each["spec"].get("clusterIP") == "None"]
    headless = {(each["metadata"]["namespace"], each["metadata"]["name"]): each["spec"] for each in services}
    names = {}
    for pod in found:
        meta, spec, status = pod["metadata"], pod["spec"], pod["status"]
        service = headless.get((meta["namespace"], spec.get("subdomain")))
        if not (service and status.get("podIP") and status["phase"] in ("Pending", "Running")):
            continue
        is_ready = any((each["type"], each["status"]) == ("Ready", "True") for each in status["conditions"])
        is_published = service.get("publishNotReadyAddresses") or (is_ready and "deletionTimestamp" not in meta)
        if is_published and service.get("selector", {}).items() <= meta.get("labels", {}).items():
            names[f"{spec.get('hostname')}.{spec['subdomain']}.{meta['namespace']}.svc.cluster.local"] = status["podIP"]
    return names


def answer(query):
    end, labels = _HEADER_BYTES, []
    while length := query[end]:
        labels.append(query[end + 1 : end + 1 + length].decode().lower())
        end += 1 + length
    address = labels[3:] == ["svc", "cluster", "local"] and addresses().get(".".join(labels))
    record = b""
    if address and query[end + 2] == _TYPE_A:  # The name is a pointer to the question's, and may not be cached.
        record = struct.pack("!HHHIH", 0xC000 | _HEADER_BYTES, _TYPE_A, 1, 0, 4) + socket.inet_aton(address)
    header = query[:2] + struct.pack("!5H", _FOUND if address else _NO_SUCH_NAME, 1, bool(record), 0, 0)
    return header + query[_HEADER_BYTES : end + 5] + record


if __name__ == "__main__":
    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind(("127.0.0.53", 53))
    while True:
        query, client = server.recvfrom(512)
        server.sendto(answer(query), client)
