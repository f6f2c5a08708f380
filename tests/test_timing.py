"""When a study's latencies are measured, and when stored ones are reused."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

from support import read_records

from nadirlab.evaluation import latency
from nadirlab.runs.storage import save_record
from nadirlab.sweeps.latency import measure_study_latency
from nadirlab.workflows import integrity


def test_latency_is_measured_once_for_all_seeds_of_a_row(learned, tmp_path, monkeypatch):
    template, template_directory = learned
    study_directory = tmp_path / "study"
    names, loaded_paths = [], []
    for limit in ("MAX_ROUNDS", "MAX_REPEATS"):
        monkeypatch.setattr(latency, limit, 1)
    workers = SimpleNamespace(call=lambda task, *arguments: task(*arguments))
    load_checkpoint = integrity.load_checkpoint
    monkeypatch.setattr(integrity, "load_checkpoint", lambda path: loaded_paths.append(path) or load_checkpoint(path))

    def add_run(**fingerprints):
        seed = len(names)
        record = replace(
            template, name=f"run{seed}", seed=seed, fingerprints=replace(template.fingerprints, **fingerprints)
        )
        save_record(record, shutil.copytree(template_directory, study_directory / "runs" / record.name))
        names.append(record.name)

    for _ in range(10):
        add_run()
    assert measure_study_latency(study_directory, "cpu", workers, names) == 1
    cost = read_records(study_directory)[0]["cost"]
    assert (cost["latency_method"], cost["speed_protocol"]["precision"]) == ("eager", "float32")

    assert measure_study_latency(study_directory, "cpu", workers, names) == 0
    add_run()
    assert measure_study_latency(study_directory, "cpu", workers, names[-1:]) == 0
    assert [record["cost"] for record in read_records(study_directory)] == [cost] * 11
    assert len(loaded_paths) == 1

    add_run(config="another row")
    assert measure_study_latency(study_directory, "cpu", workers, names[-1:]) == 2
