"""Regenerates docs/results.md from benchmarks/results and the reports of the bundled probes.

python -m benchmarks.report
"""

from benchmarks.report.page import RESULTS_PAGE_PATH, render_page

if __name__ == "__main__":
    RESULTS_PAGE_PATH.write_text(render_page(), encoding="utf-8")
    print(f"Wrote {RESULTS_PAGE_PATH}")
