"""What a page shows, as Python values."""

import csv
from pathlib import Path


def tiles(page):
    labels, values = (page.locator(f".tile {part}").all_inner_texts() for part in ("dt", ".value"))
    return dict(zip(labels, values, strict=True))


def cells(rows):
    """The words of each visible row's cells."""
    listed = rows.locator("visible=true").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.innerText))"
    )
    return [[" ".join(text.split()) for text in row] for row in listed]


def drawn(page):
    """The series that Chart.js has drawn, by label."""
    page.locator("canvas[width]").wait_for()
    series = page.locator("canvas").evaluate(
        "canvas => Chart.getChart(canvas).data.datasets.map(one => [one.label, one.data])"
    )
    return dict(series)


def downloaded(page, link):
    with page.expect_download() as download:
        page.get_by_role("link", name=link).click()
    with Path(download.value.path()).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
