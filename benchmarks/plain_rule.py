"""Perceptron on nine standard workloads, against mlpack and scikit-learn."""

from .arguments import settings
from .peers import PeerComparison
from .report import Report, plot_speedups
from .workloads import FILE_DATASETS, load_workloads

REQUIRED_DATASETS = FILE_DATASETS
REQUIRED_LIBRARIES = ["mlpack", "matplotlib"]


def run_suite(tiny):
    with Report(settings.output, "plain_rule") as report:
        for workload in load_workloads(settings.data, tiny):
            comparison = PeerComparison(workload)
            assert comparison.matches_mlpack, (
                f"the weights for {workload.name} differ from mlpack's"
            )
            label = {"workload": workload.name}
            details = {
                "rows × features, classes": workload.shape_label,
                "epochs": comparison.model.n_iter_,
            }
            report.add_row("fit", label | details | comparison.fit_row)
            report.add_row("predict", label | comparison.compare_predictions())
        report.add_geometric_mean("fit")
        report.add_geometric_mean("predict")
        plot_speedups(settings.output / "plain_rule.png", report.tables)
