"""Benchmark results as Markdown, JSON and charts, with a hardware description."""

import json
import os
import platform
import sys
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean

PACKAGES = ("numpy", "numba", "scikit-learn", "mlpack", "torch", "jax", "triton")


def get_system_info():
    """Return the processor, the core count, and the Python and `PACKAGES` versions."""
    processor = platform.processor() or platform.machine()
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        lines = cpuinfo.read_text().splitlines()
        pairs = (line.split(":", 1) for line in lines if line)
        fields = {key.strip(): value.strip() for key, value in pairs}
        processor = fields.get("model name", processor)
        if "cpu family" in fields:
            processor += f" (family {fields['cpu family']})"
    installed = {d.name.lower(): d.version for d in metadata.distributions()}
    versions = {name: installed[name] for name in PACKAGES if name in installed}
    return {
        "processor": processor,
        "cores": os.cpu_count(),
        "python": platform.python_version(),
    } | versions


def format_value(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else "" if value is None else str(value)


def format_table(rows):
    """Format a list of dicts as a Markdown table."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns)]
    lines += [[format_value(row.get(column)) for column in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


class Report:
    """Result tables, saved as `name`.json and `name`.md after each row.

    As a context manager, it prints the Markdown on exit.
    """

    def __init__(self, output_directory, name):
        self.path = output_directory / name
        self.system_info = get_system_info()
        self.tables = {}

    def add_row(self, title, row):
        self.tables.setdefault(title, []).append(row)
        line = "; ".join(f"{key}: {format_value(value)}" for key, value in row.items())
        print(f"{title}. {line}", file=sys.stderr, flush=True)
        self._write_files()

    def add_rows(self, title, rows):
        for row in rows:
            self.add_row(title, row)

    def add_geometric_mean(self, title, *columns):
        """Append a row with the geometric mean of `columns` (default: "speed-up")."""
        rows = self.tables[title]
        means = {
            column: geometric_mean(row[column] for row in rows)
            for column in columns or ["speed-up"]
        }
        self.add_row(title, {next(iter(rows[0])): "geometric mean"} | means)

    def to_markdown(self):
        parts = [", ".join(f"{k}: {v}" for k, v in self.system_info.items())]
        for title, rows in self.tables.items():
            parts.append(f"## {title}\n\n{format_table(rows)}")
        return "\n\n".join(parts) + "\n"

    def _write_files(self):
        content = {"hardware": self.system_info, "tables": self.tables}
        json_text = json.dumps(content, indent=1) + "\n"
        self.path.with_suffix(".json").write_text(json_text, encoding="utf-8")
        self.path.with_suffix(".md").write_text(self.to_markdown(), encoding="utf-8")

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        print(self.to_markdown(), flush=True)


def plot_speedups(path, tables):
    """Save a bar chart of speed-up by workload. `tables` maps panel titles to rows."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(tables), 3.8), layout="constrained")
    axes = figure.subplots(1, len(tables), squeeze=False)[0]
    for ax, (title, rows) in zip(axes, tables.items(), strict=True):
        bars = ax.barh([r["workload"] for r in rows], [r["speed-up"] for r in rows])
        ax.bar_label(bars, fmt="%.1f×", padding=2)
        ax.axvline(1, color="black", linewidth=0.8)
        ax.set(title=title, xlabel="speed-up over the faster peer")
        ax.margins(x=0.15)
        ax.invert_yaxis()
    system = get_system_info()
    figure.suptitle(f"{system['processor']}, {system['cores']} cores", size="medium")
    figure.savefig(path, dpi=100)
