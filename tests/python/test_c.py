"""The installed C library, from a program outside the tree."""

import os
import re
import shutil
import subprocess

import pytest
from conftest import EXECUTABLE, ROOT

BUILD = EXECUTABLE.resolve().parents[1]
PROJECT = """
cmake_minimum_required(VERSION 3.16)
project(example C)
find_package(afdlink 0.1 REQUIRED)
add_executable(exchange exchange.c)
target_link_libraries(exchange afdlink::afdlink)
"""


def run(*command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", BUILD, "--prefix", folder)
    return folder


@pytest.mark.parametrize("way", ["pkg_config", "cmake"])
def test_program_builds_against_the_package_and_exchanges(prefix, tmp_path, cluster, name, way):
    source = shutil.copytree(ROOT / "client/c/examples", tmp_path / "source")
    if way == "cmake":
        (source / "CMakeLists.txt").write_text(PROJECT)
        run("cmake", "-S", source, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_C_FLAGS=-ffp-contract=off")
        run("cmake", "--build", tmp_path)
    else:
        flags = run(
            "pkgconf", "--cflags", "--libs", "afdlink", env=os.environ | {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
        )
        strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-O2"]
        run(
            "cc",
            *strict,
            source / "exchange.c",
            *flags.split(),
            f"-Wl,-rpath,{prefix}/lib",
            "-o",
            tmp_path / "exchange",
        )
    # -10 * (1/3 + 2/4 + 3/5)
    expected = "the echo is 42; the first value is -14.3333; the fused kernel gives the same bits\n"
    assert run(tmp_path / "exchange", cluster.sockets[0], name) == expected


def test_library_exports_its_header_and_nothing_else(prefix):
    symbols = run("nm", "--dynamic", "--defined-only", "--just-symbols", prefix / "lib/libafdlink.so").split()
    declared = re.findall(r"^[a-z].* (afdlink_\w+)\(", (prefix / "include/afdlink/afdlink.h").read_text(), re.MULTILINE)
    assert sorted(symbols) == sorted(["AFDLINK_1", *(f"{name}@@AFDLINK_1" for name in declared)])


def test_plan_is_a_device_header(prefix, tmp_path):
    nvcc = re.search(r"AFDLINK_NVCC:FILEPATH=(.*)", (BUILD / "CMakeCache.txt").read_text())[1]
    kernel = ROOT / "client/c/examples/fused_expert.h"
    run(nvcc, "-x", "cu", "--ptx", "-arch=sm_90", "--fmad=false", f"-I{prefix}/include", kernel, "-o", tmp_path / "ptx")
    assert "fused_experts" in (tmp_path / "ptx").read_text()
