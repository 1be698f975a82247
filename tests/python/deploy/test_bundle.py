import os
import re
import subprocess
import tarfile

from daemon import ROOT
from programs import need


def test_a_bundle_runs_the_quickstart_from_anywhere_with_its_own_libraries(tmp_path):
    need("patchelf")
    subprocess.run([ROOT / "deploy/bundle", tmp_path / "bundle.tar.gz"], check=True)
    with tarfile.open(tmp_path / "bundle.tar.gz") as bundle:
        assert "commd/include/commd/commd.h" in bundle.getnames()
    subprocess.run(["tar", "-C", tmp_path, "-xzf", tmp_path / "bundle.tar.gz"], check=True)
    tree = (tmp_path / "commd").rename(tmp_path / "some where")

    loaded = subprocess.check_output(
        ["ldd", tree / "bin/commd", tree / "lib/libcommd.so"], text=True
    )
    sources = re.findall(r"lib(?:grpc|protobuf|absl|spdlog|fmt)\S* => (.*) \(", loaded)
    assert sources
    assert all(source.startswith(str(tree)) for source in sources)

    output = subprocess.check_output([tree / "deploy/quickstart"], text=True, env=os.environ)
    assert len(re.findall(r"^(inline|daemon) +4 .* correct$", output, re.MULTILINE)) == 8
