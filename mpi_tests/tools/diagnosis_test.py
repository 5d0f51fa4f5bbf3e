"""What a user can see of a running job: profiler ranges, stuck waits, and what a kill leaves."""

import os
import re
import signal
import stat
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

from harness import BIN, EMULATED, launcher, main, mpirun, output

PROFILER = Path(BIN).parent / "lib/libprinting_profiler.so"
needs_emulator = unittest.skipUnless(EMULATED["LD_LIBRARY_PATH"], "needs the emulated GPU")


class Diagnosis(unittest.TestCase):
    @unittest.skipUnless(PROFILER.exists(), "needs NVTX")
    def test_a_profiler_sees_each_transfer_and_its_path(self):
        run = mpirun(2, "late_rank", "0", env={**EMULATED, "NVTX_INJECTION64_PATH": str(PROFILER)})
        self.assertEqual(run.returncode, 0, run.stderr)
        for name in [
            "send to rank 1, tag 7, 100000 bytes: waiting",
            "send to rank 1, tag 7, 100000 bytes: ipc over ipc",
            "receive from rank 0, tag 7, 100000 bytes: ipc over ipc",
            "allreduce over 2 ranks, 400 bytes: ipc over ipc",
        ]:
            self.assertIn(f"begin gpuwire: {name}\n", run.stdout)
        self.assertEqual(run.stdout.count("begin gpuwire"), run.stdout.count("end gpuwire"))

    @needs_emulator
    def test_a_stuck_wait_says_what_it_waits_for(self):
        run = mpirun(2, "late_rank", "1400", env={**EMULATED, "GPUWIRE_STALL_REPORT": "1 s"})
        self.assertEqual(run.returncode, 0, run.stderr)
        for line in [
            "send to rank 1, tag 7, 100000 bytes: waits for the receive to be posted",
            "receive from any rank, tag 9, 12 bytes: no message has matched it",
            "allreduce over 2 ranks, 400 bytes: has not been started everywhere; waits for rank 1",
        ]:
            self.assertIn(line, run.stderr)
        # Under MPICH, a thread does the part of the rank that sleeps.
        if "HYDRA" not in output(launcher(2)[0], "--version"):
            self.assertIn("alltoall over 2 ranks, 16 bytes: runs; waits for rank 1", run.stderr)

    @needs_emulator
    def test_a_stuck_stream_says_what_it_waits_for(self):
        run = mpirun(2, "lost_rank", "1600", env={**EMULATED, "GPUWIRE_STALL_REPORT": "1"})
        self.assertEqual(run.returncode, 0, run.stderr)
        self.assertEqual(run.stdout, "queue: done\nplan: done\nreducer: done\nchannel: done\n")
        sends = [f"send on a {name}" for name in ["queue", "plan", "reducer"]]
        for what in [*sends, "signal on a channel"]:
            self.assertIn(f"the GPU has waited 1 s for rank 1 to {what} (ipc", run.stderr)

    @needs_emulator
    def test_shared_memory_is_private_and_goes_with_a_killed_rank(self):
        with tempfile.TemporaryDirectory() as folder:
            # The MPI's own segments go to the folder.
            env = {**os.environ, **EMULATED, "GPUWIRE_PATH": "pinned", "TMPDIR": folder}
            env["OMPI_MCA_btl_vader_backing_directory"] = folder
            command = [*launcher(2), f"{BIN}/late_rank", "60000"]
            with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as job:
                ranks = [int(job.stdout.readline().split()[1]) for _ in range(2)]
                maps = Path(f"/proc/{ranks[0]}/maps").read_text()
                files = [f for rank in ranks for f in Path(f"/proc/{rank}/fd").iterdir()]
                ours = [f.stat() for f in files if "memfd:gpuwire" in os.readlink(f)]
                os.kill(ranks[1], signal.SIGKILL)
                self.assertNotEqual(job.wait(timeout=60), 0)
        self.assertTrue(ours)
        for segment in ours:
            self.assertEqual(stat.S_IMODE(segment.st_mode), 0o600)
            self.assertEqual(segment.st_nlink, 0)  # It has no name, so it ends with its users.
        self.assertRegex(maps, "/memfd:gpuwire")
        self.assertNotRegex(maps, re.compile(r"/dev/shm/.*gpuwire|SYSV.*gpuwire"))
        deadline = time.monotonic() + 10
        while any(Path(f"/proc/{rank}/fd/0").exists() for rank in ranks):
            self.assertLess(time.monotonic(), deadline, "a rank outlives the job")
            time.sleep(0.05)


if __name__ == "__main__":
    main()
