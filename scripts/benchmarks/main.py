"""Times gpuwire beside a CUDA-aware Open MPI on one GPU machine; writes JSON and a plot."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from cases import Results, Runner
from plots import plot

ROOT = Path(__file__).resolve().parents[2]


def show(results: Results) -> None:
    for case, times in results.items():
        line = ", ".join(f"{name} {time:.4g}" for name, time in times.items())
        ours = times.get("gpuwire", times.get("plugin"))
        ratio = f"; {ours / times['peer']:.2f} of the peer" if ours and "peer" in times else ""
        print(f"{case}: {line}{ratio}")


def soft_roce(bin_folder: Path, out: Path) -> None:
    job = [ROOT / "mpi_tests/verbs/softroce.sh", "benchmark", bin_folder, "-"]
    with (out / "softroce.txt").open("w") as log:
        subprocess.run([ROOT / "scripts/softroce/cluster", *map(str, job)], stdout=log, check=True)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder of the programs")
    parser.add_argument("--mpirun", default="mpirun", help="the launcher for gpuwire")
    parser.add_argument("--peer", help="the launcher of a CUDA-aware Open MPI")
    parser.add_argument("--out", type=Path, default=Path("."), help="the folder for the results")
    parser.add_argument("--plot", type=Path, help="only draw the results in this file")
    parser.add_argument("--softroce", action="store_true", help="only the cases in QEMU guests")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.softroce:
        return soft_roce(options.bin.resolve(), options.out)
    failures = 0
    if options.plot:
        results = json.loads(options.plot.read_text())
    elif shutil.which("nvidia-cuda-mps-control") is None:
        sys.exit("benchmark: this needs a GPU, and its driver's nvidia-cuda-mps-control.")
    else:
        runner = Runner(options.bin.resolve(), options.mpirun, options.peer)
        results, failures = runner.everything(), runner.failures
        (options.out / "results.json").write_text(json.dumps(results, indent=1))
        show(results)
    try:
        plot(results, options.out / "pingpong.png")
    except ImportError:
        print("no plot: install matplotlib, then run again with --plot", file=sys.stderr)
    sys.exit(f"benchmark: {failures} commands failed; their cases lack times." if failures else 0)


if __name__ == "__main__":
    main()
