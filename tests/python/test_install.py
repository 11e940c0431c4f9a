"""pip builds and installs the package. To spare a download, the new environment borrows PyTorch from this one."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from conftest import ROOT, readme_example

ASK_FOR_A_GPU = """
import afdlink
try:
    afdlink.Attention(afdlink.Group("g", 1, 1, 8, 8), 0, device="cuda:99")
except afdlink.Unavailable as error:
    print(error)
"""


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    # With the same relative paths as build/release, most of its objects come from the compiler's cache.
    environment |= {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache", "CCACHE_NOHASHDIR": "1", "SKBUILD_BUILD_DIR": "build/pip"}
    environment |= (
        {"CXX": "c++", "TMPDIR": os.fspath(cwd), "CCACHE_BASEDIR": os.fspath(cwd)} if "install" in command else {}
    )
    done = subprocess.run(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.parametrize("source", ["checkout", "git_url_without_verbs"])
def test_pip_install_gives_the_package_and_the_command(tmp_path, source):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv, cwd=tmp_path)
    install = [venv / "bin/pip", "install", "--no-deps", "--verbose"]
    repository = shutil.copytree(ROOT, tmp_path / "repository", ignore=shutil.ignore_patterns("build", ".git"))
    if source == "checkout":
        run(
            *install,
            "-Ccmake.define.AFDLINK_CUDA_TARGETS=90",
            "-Ccmake.define.AFDLINK_HIP_TARGETS=",
            repository,
            cwd=tmp_path,
        )
    else:
        for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
            run("git", *step, cwd=repository)
        without = [f"-Ccmake.define.AFDLINK_{option}" for option in ("VERBS=OFF", "CUDA_TARGETS=", "HIP_TARGETS=")]
        log = run(*install, *without, f"git+{repository.as_uri()}", cwd=tmp_path)
        assert all(
            f"left out {part}" in log for part in ("the verbs transport", "the cuda back end", "the hip back end")
        )

    demo = run(venv / "bin/afdlink", "demo", "--layers", "2", cwd=tmp_path)
    assert "12 of 12 results match" in demo
    (site_packages,) = venv.glob("lib/*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert (site_packages / "afdlink/py.typed").exists()
    assert "[[2., 2." in run(venv / "bin/python", "-c", readme_example(), cwd=tmp_path)
    if source == "checkout":
        # No machine has such a GPU, and only a module that was found can say so.
        assert "GPU" in run(venv / "bin/python", "-c", ASK_FOR_A_GPU, cwd=tmp_path)
        refusal = subprocess.run([venv / "bin/afdlink", "demo", "--device=cuda:99"], capture_output=True, text=True)
        assert "GPU" in refusal.stderr
