"""A network's description that was stored without `kind` and `reads` gets them, and keeps its digest."""

import tarfile
from pathlib import Path

import kitlib
from kitlib.files.storage import fingerprint


def test_stored_descriptions_are_migrated_and_keep_their_digests(tmp_path):
    with tarfile.open(Path(__file__).with_name("additions.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    runs = {run.name: run for run in kitlib.find_runs(tmp_path / "additions/work")}
    kinds = {"first": ("mel", "logits"), "outside": ("outside", "class_map"), "probe": ("outside", "probe")}
    for name, kind in kinds.items():
        spec, stored = runs[name].spec, runs[name].info["network"]
        assert (spec.kind, spec.reads) == kind and "kind" not in stored
        assert spec.digest == fingerprint({field: value for field, value in stored.items() if value})
        assert spec.from_json(spec.to_json()) == spec
