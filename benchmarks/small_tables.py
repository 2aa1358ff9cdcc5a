"""Perceptron at high mistake rates: small real tables, and wide noisy data."""

from .arguments import settings
from .peers import compare_with_peers
from .report import Report
from .workloads import Workload, load_uci_tables, make_linear_dataset

REQUIRED_LIBRARIES = ["mlpack"]


def run_suite(tiny):
    with Report(settings.output, "small_tables") as report:
        if settings.data:
            for name, X, y in load_uci_tables(settings.data):
                row = compare_with_peers(Workload(name, X, y, 3 if tiny else 1000))
                report.add_row("UCI tables", {"table": name} | row)
            report.add_geometric_mean("UCI tables", "speed-up", "predict speed-up")
        else:
            print("Skipped without --data: the UCI tables")
        shape = (100, 20, 7) if tiny else (30_000, 1000, 7)
        X, y = make_linear_dataset(*shape, noise=0.1, seed=settings.seed)
        report.add_row("Wide and noisy", compare_with_peers(Workload("", X, y, 10)))
