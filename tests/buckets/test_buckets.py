import sys
from pathlib import Path

import pytest

import tpu_models as tm
from tests.buckets.servers import weed
from tests.isolated import run_isolated, skip_loudly

INSIDE = Path(__file__).with_name("with_servers.py")


@pytest.mark.slow
def test_against_seaweedfs():
    if not weed():
        skip_loudly("S3 needs `weed`: micromamba create -p .venv/seaweedfs -c conda-forge seaweedfs")
    run_isolated(INSIDE, "-k", "s3")


@pytest.mark.slow
def test_against_an_emulator_of_gcs():
    run_isolated(INSIDE, "-k", "gcs")


@pytest.mark.parametrize(
    ("url", "module", "extra"), [("s3://a/b", "s3fs", "s3"), ("gs://a", "gcsfs.core", "gcs")]
)
def test_the_missing_extra_is_named(url, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(tm.Error, match=rf"pip install '.\[{extra}\]'"):
        tm.load(url)


@pytest.mark.parametrize("url", ["s3://", "gs:///folder", "s3://a/b*"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(tm.Error, match="BUCKET/PATH"):
        tm.load(url)
