"""The HTML report, the figures, the dashboard and the notebooks, on one small study with special characters."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import warnings
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import matplotlib as mpl
import nbformat
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from nbclient import NotebookClient
from PIL import Image
from support import NADIRLAB, ROOT, TRAIN, parse_markdown_table, run_cli, run_command

import nadirlab
from nadirlab.cli import main
from nadirlab.data.synthetic import write_demo
from nadirlab.report.figures.fonts import select_font_families
from nadirlab.report.figures.style import encode_figure, use_report_style
from nadirlab.report.study import read_study

CLASS_NAMES = ["<b>car</b>", "a & b", "_50%", "$x_1^$", "=1|2", "中"]
FIGURE_NAMES = [
    "forest",
    "tradeoff",
    "training",
    "losses",
    "dataset",
    "pr_rows",
    "pr_classes",
    "confusion",
    "errors",
    "versus",
    "heat",
    "samples",
    "model",
]
BROWSER_SCRIPT = """<script>
const table = [...document.querySelectorAll("table")].find(table => table.textContent.includes("GFLOPs"));
const button = [...table.querySelectorAll("button")].find(button => button.textContent == "Params (M)");
function sortAndListRows() {
  button.click();
  return [...table.tBodies[0].rows].map(row => row.cells[0].textContent);
}
const rowOrders = [sortAndListRows(), sortAndListRows()];
const cellTexts = [...document.querySelectorAll("td")].map(cell => cell.textContent);
addEventListener("load", () => {
  const imageCount = [...document.images].filter(image => image.naturalWidth > 300).length;
  document.body.textContent = JSON.stringify({rowOrders, cellTexts, imageCount});
});
</script>"""
BROWSER_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--enable-logging=stderr",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--dump-dom",
]


@pytest.fixture(scope="module")
def study(quick, tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    write_demo(directory / "demo", {"train": 6, "val": 4})
    data_config = {"train": "images/train", "val": "images/val", "names": CLASS_NAMES}
    (directory / "demo/data.yaml").write_text(json.dumps(data_config))
    (directory / "experiments").mkdir()
    (directory / "experiments/demo.yaml").write_text("rows: {baseline: {}, _$se$: {neck: se}}")
    overrides = ["data.root=demo", "figures=true", "experiment=glob(demo-*)", "seed=0,1", "wandb.mode=disabled"]
    assert run_command(TRAIN, "-m", *quick, *overrides, cwd=directory).stderr == ""
    return directory / "results/demo"


def test_each_figure_is_written_as_png_and_pdf(study):
    for name in FIGURE_NAMES:
        assert np.asarray(Image.open(study / f"figures/{name}.png").convert("L")).std() > 5
        assert b"/Type3" not in (study / f"figures/{name}.pdf").read_bytes()
    assert parse_markdown_table((study / "verdicts.md").read_text(encoding="utf-8"))[0]["95% CI (scenes)"] != "–"


def test_distributions_count_the_boxes_of_the_audit(study):
    (path,) = study.glob("runs/*/exhibits/distribution.npz")
    arrays = np.load(path)
    splits = nadirlab.audit(study.parents[1] / "demo").splits
    for index, split in enumerate(("train", "val")):
        assert arrays["class_counts"][index].tolist() == list(splits[split].classes.values())
        assert arrays["size_counts"][index].sum() == splits[split].boxes
        median_bin = np.searchsorted(arrays["size_counts"][index].cumsum(), splits[split].boxes / 2)
        assert arrays["size_edges"][median_bin] == pytest.approx(splits[split].box_side.median, rel=0.2)


def test_non_latin_labels_have_glyphs(study, capsys):
    figure = Figure((2, 0.4))
    with use_report_style(read_study(study).sections[0]):
        figure.text(0, 0.4, "中 车辆 飛行機 자동차 самолёт سيارة")
        warnings.simplefilter("error")  # Matplotlib warns of each missing glyph
        _, pdf = encode_figure(figure)
    assert b"NotoSansCJK" not in pdf and b"/Type3" not in pdf
    assert capsys.readouterr().err == ""


def test_character_without_font_is_reported(monkeypatch, capsys):
    bundled_fonts = [font for font in fontManager.ttflist if font.fname.startswith(mpl.get_data_path())]
    monkeypatch.setattr(fontManager, "ttflist", bundled_fonts)
    assert select_font_families("car รถ") == mpl.rcParams["font.family"]
    assert "labels: ถร." in capsys.readouterr().err


def test_page_is_self_contained_and_escapes_user_text(study):
    page = (study / "report.html").read_text(encoding="utf-8")
    assert not re.search(r'src="(?!data:)|url\(|https?:', page)
    assert page.index("Significance tests") < page.index("Ablation study")
    assert all(f">{html.escape(name)}</td>" in page for name in CLASS_NAMES)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_page_loads_images_and_sorts_tables_in_browser(study, tmp_path):
    page = (study / "report.html").read_text(encoding="utf-8")
    page_path = tmp_path / "page.html"
    page_path.write_text(page.replace("</body>", f"{BROWSER_SCRIPT}</body>"), encoding="utf-8")
    command = ["chromium", *BROWSER_FLAGS, f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    process = subprocess.run([*command, page_path.as_uri()], capture_output=True, text=True, timeout=120)
    assert "CONSOLE" not in process.stderr
    result = json.loads(html.unescape(re.search(r"<body>(.*)</body>", process.stdout, re.DOTALL)[1]))
    assert result["rowOrders"] == [["_$se$", "YOLOv5n"], ["YOLOv5n", "_$se$"]]
    assert result["imageCount"] == len(FIGURE_NAMES)
    assert set(CLASS_NAMES) <= set(result["cellTexts"])


def test_report_rebuilds_or_skips_corrupt_inputs_and_protects_edited_figures(study, tmp_path, capsys):
    study_copy = shutil.copytree(study, tmp_path / "demo")
    corrupt_run, _, incomplete_run, _ = sorted(study_copy.glob("runs/*"))
    (corrupt_run / "analysis.npz").write_bytes(b"corrupt")
    (corrupt_run / "curves.csv").write_text("epoch\ncorrupt")
    (incomplete_run / "analysis.npz").unlink()
    (incomplete_run / "model.ckpt").unlink()
    for name in ("training.pdf", "mine.png"):
        (study_copy / "figures" / name).write_text("mine")
    (study_copy / "figures/forest.png").write_text("edited")

    main(["report", str(study_copy), "--layer", "backbone.stages.p3", "--overwrite"])
    assert f"{corrupt_run / 'curves.csv'} is not a valid table" in capsys.readouterr().err
    for run_directory in (corrupt_run, incomplete_run):
        assert len(np.load(run_directory / "analysis.npz")["map"]) == 1000
    assert len(list(study_copy.glob("runs/*/exhibits/heat-backbone*"))) == 1
    page = (study_copy / "report.html").read_text(encoding="utf-8")
    assert "is not a valid table" in page and "layer backbone.stages.p3" in page
    assert not (study_copy / "figures/training.png").exists()
    assert [(study_copy / "figures" / name).read_text() for name in ("training.pdf", "mine.png")] == ["mine"] * 2
    assert (study_copy / "figures/forest.png").read_bytes() == (study / "figures/forest.png").read_bytes()

    with pytest.raises(SystemExit, match="nonexistent"):
        run_cli(capsys, "report", study_copy, "--layer", "nonexistent")
    assert "out of date" in run_cli(capsys, "report", study_copy, "--tables", "--margin", "1")
    assert "nonexistent" not in (study_copy / "report.json").read_text()


def test_dashboard_groups_runs_by_row(study, tmp_path, monkeypatch):
    saved_views = []

    class WandbHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            variables = json.loads(self.rfile.read(int(self.headers["Content-Length"]))).get("variables") or {}
            if "spec" in variables:
                saved_views.append(json.loads(variables["spec"]))
            viewer = {"id": "1", "entity": "lab", "username": "lab", "teams": {"edges": []}}
            data = {"viewer": viewer, "upsertView": {"view": {"id": "1", "name": "nw-abc-v"}}, "serverInfo": {}}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": data}).encode())

    with HTTPServer(("127.0.0.1", 0), WandbHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NETRC", str(tmp_path / "none"))
        monkeypatch.delenv("WANDB_API_KEY", raising=False)
        assert "wandb login" in run_command(NADIRLAB, "dashboard", study, cwd=tmp_path, ok=False).stderr
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        stdout = run_command(NADIRLAB, "dashboard", study, "--entity", "lab", cwd=tmp_path).stdout
        server.shutdown()
    assert "/lab/nadirlab?nw=abc" in stdout
    (run_set,) = saved_views[0]["section"]["runSets"]
    assert run_set["grouping"] == [{"section": "run", "name": "group"}]
    assert '"value": "demo"' in json.dumps(run_set["filters"])


@pytest.mark.parametrize(
    ("name", "expected_output"),
    [
        ("reading_a_study", "Comparison(difference="),
        pytest.param("adding_a_module", "attention=gate", marks=pytest.mark.slow),
    ],
)
def test_notebook_runs(study, tmp_path, monkeypatch, name, expected_output):
    shutil.copytree(study, tmp_path / "results/demo")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert expected_output in outputs and "image/png" in outputs
    assert "error:" not in outputs
