"""What the bridge declares of ONNX Runtime's C interface, against the real header."""

import re
import subprocess

from bridged import HEADERS, headers

from collage.tools.bridge import FOLDER

OURS = (FOLDER / "api.h").read_text()
HARMLESS = """SetSessionExecutionMode EnableMemPattern DisableMemPattern EnableCpuMemArena
    DisableCpuMemArena SetSessionLogId SetSessionLogVerbosityLevel SetSessionLogSeverityLevel
    SetSessionGraphOptimizationLevel SetInterOpNumThreads RunOptionsSetRunLogVerbosityLevel
    RunOptionsSetRunLogSeverityLevel RunOptionsSetRunTag RunOptionsSetTerminate
    RunOptionsUnsetTerminate SessionOptionsSetCustomCreateThreadFn
    SessionOptionsSetCustomThreadCreationOptions SessionOptionsSetCustomJoinThreadFn
    SetUserLoggingFunction SetDeterministicCompute SessionOptionsSetLoadCancellationFlag
    RunOptionsSetSyncStream"""
CHECKS = """
#include <onnxruntime_c_api.h>
#include <type_traits>
#include "api.h"
using namespace collage::bridge;
#define AT(slot, name) static_assert(offsetof(OrtApi, name) == slot * sizeof(void*), #name);
#define SAME(Real, Own, name) static_assert(std::is_convertible_v<decltype(Real::name), \
    decltype(Own::name)>, #name);
#define FUNCTION(slot, Result, name, ...) AT(slot, name) SAME(OrtApi, Api, name)
#define FIELD(Real, Own, name) SAME(Real, Own, name) \
    static_assert(offsetof(Real, name) == offsetof(Own, name), #name);
template <class... Words> constexpr bool takes_words(OrtStatus* (*)(Words...)) {
  return sizeof...(Words) <= 8 && ((sizeof(Words) <= 8 && !std::is_floating_point_v<Words>) && ...);
}
#define DOUBT(slot, name) AT(slot, name) static_assert(takes_words(decltype(OrtApi::name){}));
COLLAGE_FUNCTIONS(FUNCTION)
COLLAGE_DOUBTS(DOUBT)
static_assert(sizeof(OrtApi) == kKnownSlots * sizeof(void*));
"""


def test_each_slot_signature_field_and_number_is_as_in_the_real_header():
    lines = [CHECKS]
    for own, real, body in re.findall(r"struct (\w+) \{  // (Ort\w+)(.*?)\n\};", OURS, re.S):
        lines += [f"FIELD({real}, {own}, {name})" for name in re.findall(r"\(\*(\w+)\)", body)]
    for body in re.findall(r"^enum \w+ : int \{(.*)\};", OURS, re.M):
        lines += [f"static_assert({each.replace('=', '==')});" for each in body.split(",")]
    command = [
        "c++",
        "-std=c++17",
        "-fsyntax-only",
        "-w",
        headers(),
        f"-I{FOLDER}",
        "-x",
        "c++",
        "-",
    ]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert (done.returncode, done.stderr, len(lines) > 25) == (0, "", True)


def test_each_function_that_changes_options_is_watched_or_known_to_be_harmless():
    command = ["cc", "-E", "-P", "-w", headers(), HEADERS / "onnxruntime_c_api.h"]
    table = subprocess.check_output(command, text=True).split("struct OrtApi {")[1].split("\n};")[0]
    changing = re.findall(r"\(\s*\*\s*(\w+)\)\(\s*Ort(?:Session|Run)Options\s*\*(?!\*)", table)
    unwatched = [name for name in changing if not re.search(rf"F\(\d+, (\w+, )?{name}\b", OURS)]
    assert unwatched == HARMLESS.split()
