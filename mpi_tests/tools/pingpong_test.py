import csv
import json
import re
import unittest

from harness import EMULATED, NO_GPU, main, mpirun

needs_emulator = unittest.skipUnless(EMULATED["LD_LIBRARY_PATH"], "needs the emulated GPU")


def pingpong(*flags, env=NO_GPU, ranks=2):
    return mpirun(ranks, "gpuwire-pingpong", "--iterations=3", "--window", "4", *flags, env=env)


class PingPong(unittest.TestCase):
    def test_says_first_that_there_is_no_gpu(self):
        run = pingpong("--sizes", "0,8:16,1MiB")
        self.assertEqual(run.returncode, 0, run.stderr)
        self.assertIn("No GPU", run.stdout.splitlines()[0])
        self.assertRegex(run.stdout, r"1 MiB +gpuwire +host/mpi")

    @needs_emulator
    def test_json_compares_with_the_alternatives(self):
        run = pingpong("--sizes=64k", "--compare", "--json", env=EMULATED)
        rows = json.loads(run.stdout)["results"]
        paths = {row["method"]: row["path"] for row in rows}
        self.assertEqual(paths["gpuwire"], "ipc/ipc")
        self.assertLessEqual({"by-hand", "limit"}, set(paths))
        for row in rows:
            self.assertTrue(0 < row["p10_us"] <= row["median_us"] <= row["p90_us"], row)

    @needs_emulator
    def test_the_summary_has_the_ratios_of_the_figures(self):
        run = pingpong("--sizes=1M,8", "--compare", "--json", env=EMULATED)
        report = json.loads(run.stdout)
        rows = [row for row in report["results"] if row["test"] == "latency"]
        times = {(row["method"], row["bytes"]): row["median_us"] for row in rows}
        summary = "\n".join(report["remarks"])
        self.assertRegex(summary, r"Path: .* at 8 B, and CUDA IPC \(ipc/ipc\) at 1 MiB")
        self.assertIn("cannot send these buffers", summary)
        for method, name in {"by-hand": "by hand", "limit": "no protocol"}.items():
            pair = re.search(f"{name}, gpuwire is (.*) at 8 B, and (.*) at 1 MiB", summary)
            for size, text in zip([8, 2**20], pair.groups(), strict=True):
                factor = 1 if text == "level" else float(text.split()[0])
                said = factor if text.endswith("fast") else 1 / factor
                speed = times[method, size] / times["gpuwire", size]
                self.assertAlmostEqual(said / speed, 1, delta=0.07, msg=text)

    @needs_emulator
    def test_the_summary_ends_with_one_cure(self):
        for flags, env, cure in [
            ([], {}, "no setting would help"),
            ([], {"CUDA_VISIBLE_DEVICES": "0"}, "nvidia-cuda-mps-control -d"),
            (["--memory=pool", "--sizes=8"], {"CUDA_VISIBLE_DEVICES": "0"}, "MPS"),
            ([], {"GPUWIRE_PATH": "pinned"}, "unset GPUWIRE_PATH"),
            (["--sizes=8"], {"GPUWIRE_TRANSPORT": "mpi"}, "unset GPUWIRE_TRANSPORT"),
            (["--memory=managed"], {"GPUWIRE_MANAGED": "host"}, "unset GPUWIRE_MANAGED"),
            (["--memory=pool"], {}, "cudaMalloc"),
            (["--memory=pool", "--sizes=8"], {}, "cudaMalloc"),
            (["--memory=device,pinned", "--sizes=8"], {}, "both buffers in GPU memory"),
            (["--memory=pageable"], {}, "use GPU memory"),
        ]:
            flags = ["--sizes=1M", "--tests=latency", "--compare", *flags]
            run = pingpong(*flags, env={**EMULATED, **env})
            self.assertRegex(run.stdout.splitlines()[-1], f"To make it faster: .*{cure}")

    @needs_emulator
    def test_a_fallback_shows_as_the_path(self):
        env = {**EMULATED, "EMULATED_GPU_LOSES_PEER_WRITES": "1"}
        for sizes in ["1M", "8,1M"]:
            run = pingpong("--compare", "--tests=latency", "--sizes", sizes, env=env)
            self.assertRegex(run.stdout, r"1 MiB +gpuwire +pinned/shm")
            self.assertRegex(run.stdout, r"Path: .*pinned host memory .* at 1 MiB")
            self.assertIn("failed to start", run.stdout.splitlines()[-1])

    @needs_emulator
    def test_csv_and_report_with_a_memory_kind_per_side(self):
        env = {**EMULATED, "GPUWIRE_REPORT": "on"}
        flags = ["--sizes=1M", "--memory", "Pool,pageable", "--tests=latency", "--csv"]
        run = pingpong(*flags, env=env)
        rows = list(csv.DictReader(run.stdout.splitlines()))
        self.assertEqual([(r["bytes"], r["path"]) for r in rows], [("1048576", "pinned/shm")])
        self.assertIn("path pinned: sent 11 messages, 11534336 bytes", run.stderr)

    def test_bad_input_is_named_once(self):
        for arguments, text in [
            ({"flags": ["--size", "8"]}, "Did you mean --sizes?"),
            ({"flags": ["--sizes", "64:8"]}, "'64:8' is neither"),
            ({"flags": ["--memory", "device"]}, "needs a GPU"),
            ({"ranks": 1}, "needs 2 ranks"),
            ({"env": {"GPUWIRE_LOG": "loud"}}, "GPUWIRE_LOG='loud'"),
        ]:
            run = pingpong(*arguments.pop("flags", []), **arguments)
            self.assertEqual(run.returncode, 2, run.stderr)
            self.assertEqual(run.stderr.count(text), 1, run.stderr)


if __name__ == "__main__":
    main()
