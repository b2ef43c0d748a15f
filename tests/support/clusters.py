from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import find_free_ports, run_process

ROOT = Path(__file__).parents[2]
FLAGS = ("--data-dir", ROOT / "data", "--set", "mlflow.enabled=false")


@dataclass(frozen=True)
class Cluster:
    url: str
    state_directory: Path

    def build_submit_command(self, job, *flags):
        return (ROOT / "scripts/submit.sh", self.url, ROOT / f"jobs/{job}.py", *flags)

    def read_executor_log(self, worker):
        """Return the stderr of the latest executor of `worker`."""
        log_paths = sorted(self.state_directory.glob(f"worker-{worker}/*/*/stderr"))
        return log_paths[-1].read_text() if log_paths else ""

    def get_worker_pid(self, worker):
        return int((self.state_directory / "pids").read_text().split()[worker])


@contextmanager
def start_standalone_cluster(state_directory):
    environment = {
        "CLUSTER_DIR": str(state_directory),
        "CLUSTER_PORT": str(*find_free_ports(1)),
        "PYTHONPATH": "",
    }
    try:
        yield Cluster(
            run_process(ROOT / "scripts/cluster.sh", "start", **environment).strip(),
            state_directory,
        )
    finally:
        run_process(ROOT / "scripts/cluster.sh", "stop", **environment)
