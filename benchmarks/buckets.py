"""A conversion from bucket to bucket through dropped connections and a kill, and back, on SeaweedFS.

    scripts/isolated python -m benchmarks.buckets [--layers 2] [--max-memory 768MiB]

It needs the test extra, `weed` on the PATH, and free disk space for four times the checkpoint.
"""

import argparse
import hashlib
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.convert import CONVERT, SHAPES, make, measure
from tests.buckets import servers


def digests(client: Any, url: str) -> dict[str, str]:
    """Of each tensor's dtype, shape and bytes, read with the server's own client and none of our code."""
    found = {}
    for name in client.glob(f"{url}/*.safetensors"):
        with client.open(name) as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
            header.pop("__metadata__")
            for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
                start, stop = entry["data_offsets"]
                digest = hashlib.sha256(repr((entry["dtype"], entry["shape"])).encode())
                for offset in range(start, stop, 1 << 26):
                    digest.update(file.read(min(1 << 26, stop - offset)))
                found[key] = digest.hexdigest()
    return found


def main() -> None:
    import fsspec

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--max-memory", default="768MiB")
    arguments = parser.parse_args()
    limit = ("--max-memory", arguments.max_memory)
    with tempfile.TemporaryDirectory() as scratch, servers.s3(Path(scratch)) as proxy:
        local = Path(scratch, "source")
        print(make(local, SHAPES["dense"] | {"num_hidden_layers": arguments.layers}), flush=True)
        source, there, back = (f"{proxy.root}/{name}" for name in ("source", "orbax", "back"))
        for file in local.iterdir():  # In small parts: a child's peak memory starts from this process's.
            proxy.client.put_file(str(file), f"{source}/{file.name}", chunksize=8 << 20, max_concurrency=1)
        proxy.cut_every = 100_000_000
        with subprocess.Popen([*CONVERT, source, there, *limit]) as process:
            while proxy.passed["up"] < 500_000_000 and process.poll() is None:
                time.sleep(0.1)
            process.kill()
        for name, *flags in (("resumed, to Orbax", source, there), ("back", there, back, "--to=safetensors")):
            proxy.reset()
            proxy.cut_every = 100_000_000
            seconds, peak = measure(*CONVERT, *flags, *limit)
            print(
                f"{name}: {seconds:.0f} s, {peak:.0f} MiB, cuts {proxy.cuts}, bytes {proxy.passed}",
                flush=True,
            )
        expected = digests(fsspec.filesystem("file"), str(local))
        assert expected and digests(proxy.client, back) == expected
        print(f"All {len(expected)} tensors are equal.")


if __name__ == "__main__":
    main()
