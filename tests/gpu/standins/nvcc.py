"""Compiles TVM's CUDA source for the host, as a library that the stand-in driver can run."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

KERNEL = r'extern "C" __global__ void (?:__launch_bounds__\((\d+).*?\) )?(\w+)\((.*?)\) {'
ALIGNED = r"(?:(?:alignas|__align__)\((\d+)\) )?"
# The sanitizers' checks, without their libraries: launch.h has the functions that they call.
CHECKS = [
    "-fsanitize=kernel-address,alignment,bounds",
    "--param=asan-instrumentation-with-call-threshold=0",
]


def for_the_host(kernel):
    numbers = itertools.count(1)

    def shared(found):
        alignment, kind, name, size = found.groups()
        alignment = alignment or f"alignof({kind})"
        place = f"{next(numbers)}, {size} * sizeof({kind}), {alignment}" if size else "0, 0, 0"
        return f"{kind}* {name} = ({kind}*)standin_shared({place});"

    code = re.sub(rf"(?:extern )?__shared__ {ALIGNED}([\w ]+) (\w+)\[(\d*)\];", shared, kernel)
    if not (found := re.match(KERNEL, code)):
        return code  # the prelude, or a declaration
    bound, name, parameters = found.groups()
    types = [x.replace("__restrict__", "").rsplit(None, 1)[0] for x in parameters.split(",") if x]
    kinds = "".join("*" if "*" in kind else "n" for kind in types)
    arguments = ", ".join(f"*({kind}*)&a[{index}]" for index, kind in enumerate(types))
    pauses = int(any(word in code for word in ("__syncthreads", "__shfl", "wmma")))
    return f"""{code}
UNCHECKED static void call_{name}(void** a) {{ {name}({arguments}); }}
extern "C" {{
Entry {name}_entry = {{call_{name}, "{kinds}", {pauses}}};
unsigned {name}_bound = {bound or 1024};
}}
"""


if "--version" in sys.argv:
    print("Stand-in, V0.0.2")
    sys.exit()
source, output = Path(sys.argv[-3]).read_text(), sys.argv[-1]
ours = source[source.index("// Comes before the kernels") :]  # TVM's own headers are for nvcc
code = "".join(map(for_the_host, re.split(r'(?=extern "C" __global__)', ours)))
flags = ["-std=c++20", "-O1", "-w", "-fno-strict-aliasing", "-fno-gnu-unique", "-fPIC"]
headers = [f"-include{Path(__file__).with_name(name)}" for name in ("kernel.h", "mma.h")]
compiled = ["c++", *flags, *CHECKS, *headers, "-c", "-xc++", "-", "-o", "kernels.o"]
linked = ["c++", "-shared", "kernels.o", sys.argv[1], "-o", output]
failure = subprocess.run(compiled, input=code, text=True).returncode
sys.exit(failure or subprocess.run(linked).returncode)
