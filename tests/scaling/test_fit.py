import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import StokerError
from stoker.scaling import amounts
from stoker.scaling.fitting import fit
from stoker.scaling.laws import CHINCHILLA, Law
from stoker.scaling.trends import trends
from support import run_cli

TRUE = Law(1.7, 400.0, 1500.0, 0.33, 0.35)
GRID = [(n, d) for n in (2e7, 1e8, 5e8, 7e9) for d in (1e9, 4e9, 3e10, 2e11)]
RUNS = [(n, d, round(TRUE.loss(n, d), 4)) for n, d in GRID]


def table(tmp_path, rows, header="params,tokens,loss", spell="{:.0f},{:.0f},{}".format, encoding="utf-8"):
    path = tmp_path / "runs.csv"
    path.write_text("\r\n".join([header, *(spell(*row) for row in rows)]), encoding=encoding)
    return path


def test_chinchillas_points_give_the_published_fit(shared_data, tmp_path):
    points, chart = shared_data / "scaling" / "chinchilla_points.csv", tmp_path / "fit.svg"
    done = run_cli("fit", points, "--drop-worst", 5, "--bootstrap", 40, "--json", "--chart", chart)
    found = json.loads(done.stdout)
    assert [found[key] for key in ("E", "alpha", "beta")] == pytest.approx([1.8172, 0.3473, 0.3672], abs=1e-3)
    for key, error in (("E", 0.026), ("alpha", 0.015), ("beta", 0.021)):  # Besiroglu et al.'s standard errors
        assert 2 * error < np.ptp(found["intervals"][key]) < 6 * error
    assert found["isoflop"]["exponent"] == pytest.approx(0.49, abs=0.04)  # the second approach of Hoffmann et al.
    assert not found["warnings"] and not found["lowered"] and "IsoFLOP" in chart.read_text()


@pytest.mark.parametrize("seed", range(3))
def test_a_law_is_found_again_in_spite_of_noise_and_a_bad_run(tmp_path, seed):
    random = np.random.default_rng(seed)
    law = TRUE._replace(E=random.uniform(1, 2), alpha=random.uniform(0.28, 0.36), beta=random.uniform(0.3, 0.4))
    rows = [(n, d, law.loss(n, d) * random.normal(1, 0.002)) for n, d in GRID * 2]
    found = fit(table(tmp_path, [*rows, (1e8, 4e9, 1.15 * law.loss(1e8, 4e9))]), bootstrap=0).law
    assert (found.alpha, found.beta) == pytest.approx((law.alpha, law.beta), abs=0.025)
    assert found.loss(7e10, 1e12) == pytest.approx(law.loss(7e10, 1e12), rel=0.02)


def test_a_narrow_ladder_is_not_given_a_floor_by_the_bend_of_its_curves(tmp_path):
    def kaplans(n, d):  # equation 1.5 of Kaplan et al. 2020
        return ((6.4e13 / n) ** (0.076 / 0.103) + 1.8e13 / d) ** 0.103

    ladder = [(n * c**0.55, 4e16 * c / (n * c**0.55)) for c in (1, 2.5, 6, 16) for n in (3e7, 6e7, 1.2e8, 2.4e8)]
    found = fit(table(tmp_path, [(n, d, kaplans(n, d)) for n, d in ladder]), bootstrap=20)
    far = (1.4e9, 4.6e9)  # ten times the compute
    errors = [
        law.loss(*far) / kaplans(*far) - 1 for law in (found.law, found.predictor.law, found.lowered.resampled[0])
    ]
    assert errors[0] > 0.03 and abs(errors[1]) < 0.015 and abs(errors[2]) < 1e-3  # the last has no floor
    assert "Predictions take half" in found.as_text()
    assert not fit(table(tmp_path, [(n, d, TRUE.loss(n, d)) for n, d in ladder]), bootstrap=0).lowered


def test_isoflop_valleys_lie_at_the_laws_best_sizes(tmp_path):
    sizes = [(c, CHINCHILLA.best_size(c) * factor) for c in (1e18, 1e19, 1e20) for factor in (0.3, 0.6, 1.4, 3)]
    rows = [(n, c, CHINCHILLA.loss(n, c / (6 * n))) for c, n in sizes]
    found = fit(table(tmp_path, rows, "N,FLOPs,L"), bootstrap=0)
    assert [each.parameters for each in found.minima] == pytest.approx(
        [CHINCHILLA.best_size(c) for c in (1e18, 1e19, 1e20)], rel=0.02
    )


def german(n, d, loss):
    return f"{n:,.0f};{d:.2E};{loss:.4f}".translate(str.maketrans(",.", ".,"))


@pytest.mark.parametrize(
    ("header", "spell", "encoding"),
    [
        ("Model Size,Training tokens,Val. loss", '"{:,.0f}",{:g},{}'.format, "utf-8-sig"),
        ("sep=;\r\nLäufe;;\r\n;;\r\nParams;Tokens;Loss", german, "cp1252"),
        ("\tparams\ttokens\tloss", lambda n, d, loss: f"0\t{n / 1e6:g}M\t{d / 1e9:g} billion\t{loss}", "utf-16"),
        ("Parameters (B),Tokens (B),loss", lambda n, d, loss: f"{n / 1e9},{d / 1e9},{loss}\r\n,,", "utf-8"),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, header, spell, encoding):
    points = fit(table(tmp_path, RUNS, header, spell, encoding), bootstrap=0).points
    assert pytest.approx(np.array(RUNS)) == np.array(points[:3]).T


@given(st.integers(1, 10**15), st.sampled_from(["{:,}", "{:_}", "{:.16e}", "$ {:,}.00", "{}"]))
def test_every_spelling_of_a_number(number, spelling):
    text = spelling.format(number)
    assert amounts.number(text) == amounts.number(text.translate(str.maketrans(",.", ".,")), ",") == number


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no header with rows below it"),
        (RUNS[:5], "5 different runs"),
        (RUNS[:3] * 4, "3 different runs"),
        (RUNS[:8], "2 model sizes"),
        ([(n, d, 3.0) for n, d in GRID], "the same loss"),
        ([(n, 20 * n, TRUE.loss(n, 20 * n)) for n in np.geomspace(1e7, 1e10, 12)], "cannot be told apart"),
        ([(n, d, 8 - loss) for n, d, loss in RUNS], "does not fall"),
        ([(n, d, 3 + math.sin(i * i)) for i, (n, d) in enumerate(GRID)], "does not fall"),
        ([*RUNS, (1e8, 1e9, -2)], "line 18: 'loss' is -2"),
        ([*RUNS, (1e8, 1e9, "low")], "line 18: 'low' under 'loss'"),
        ([*RUNS, (1e8, 1e9, "2,5")], "line 18, has 4 cells"),
    ],
)
def test_points_that_cannot_give_a_law_are_refused(tmp_path, rows, message):
    with pytest.raises(StokerError, match=message):
        fit(table(tmp_path, rows), bootstrap=0)


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ([RUNS[i] for i in (0, 2, 5, 7, 8, 11, 13)], "are few"),
        ([(n, d, TRUE.loss(n, 1e10)) for n, d in GRID], "beta means little"),
        ([(n, d, TRUE.loss(n, d)) for n in (1e8, 1.3e8, 2e8) for d in (1e9, 4e9, 3e10, 2e11)], "alpha is uncertain"),
    ],
)
def test_a_doubtful_fit_says_so(tmp_path, rows, warning):
    assert warning in " ".join(fit(table(tmp_path, rows), bootstrap=0).warnings)


def test_a_floor_that_the_runs_do_not_show_has_a_wide_interval(tmp_path):
    random = np.random.default_rng(3)
    rows = [(n, d, TRUE._replace(E=-0.2, alpha=0.25, beta=0.25).loss(n, d) * random.normal(1, 0.02)) for n, d in GRID]
    found = fit(table(tmp_path, rows), bootstrap=20)
    assert found.law.E < 0.01 and found.intervals["E"][1] > 0.1 and "no floor" in " ".join(found.warnings)


def test_a_plan_takes_a_fit_whose_table_needed_flags(tmp_path):
    path, saved = table(tmp_path, RUNS, "weights,tokens,loss"), tmp_path / "fit.json"
    with pytest.raises(StokerError, match="what it prints with --json"):
        stoker.plan(fit=path, flops=1e20)
    saved.write_text(json.dumps(fit(path, params_column="weights", bootstrap=0).as_json()), encoding="utf-16")
    planned = stoker.plan(fit=saved, flops=1e20)
    assert planned.predicted_loss == pytest.approx(TRUE.loss(planned.parameters, planned.tokens), rel=1e-3)
    saved.write_text('{"points": {"parameters": [1], "tokens": [[2]], "loss": "x", "flops": null}}')
    with pytest.raises(StokerError, match="is not what `stoker fit --json` prints"):
        stoker.plan(fit=saved, flops=1e20)


def test_an_unknown_column_lists_those_that_there_are(tmp_path):
    path = table(tmp_path, RUNS, "weights,tokens,loss")
    with pytest.raises(StokerError, match=r"--params-column\. Give it one of: 'weights', 'tokens', 'loss'"):
        fit(path)
    assert fit(path, params_column="Weights", bootstrap=0).law == pytest.approx(TRUE, rel=0.02)


def test_compute_grew_as_epoch_found(shared_data, tmp_path):
    done = run_cli(
        "trends", shared_data / "scaling" / "notable_ai_models.csv.xz", "--json", "--chart", tmp_path / "t.svg"
    )
    rows = {(row["quantity"], row["era"]): row for row in json.loads(done.stdout)["trends"]}
    slopes = [rows["compute", era]["orders_of_magnitude_per_year"] for era in ("before 2010", "from 2010")]
    assert slopes == pytest.approx([0.18, 0.67], abs=0.005)
    assert "parameters" in (tmp_path / "t.svg").read_text()
    hardware = trends(shared_data / "scaling" / "ml_hardware.csv").series
    assert {"FLOP/s", "FLOP/s per dollar", "FLOP/s per watt", "bandwidth"} <= hardware.keys()
    assert hardware["FLOP/s per watt"].column == "Max performance / TDP (W)"


@pytest.mark.parametrize("date", ["{}-03-20", "20/03/{}", "3/20/{}", "20.03.{}", "20 Mar {}", "{}"])
def test_a_doubling_each_year_in_any_spelling_of_dates(tmp_path, date):
    rows = [(date.format(year), 2.0 ** (year - 1990), "Text" if year % 2 else "Image") for year in range(1991, 2024)]
    found = trends(table(tmp_path, rows, "Date,Params,Kind", "{},{},{}".format), splits=[2000], where=["kind=text"])
    eras = found.series["parameters"].trends
    assert [(each.era, each.points) for each in eras] == [("before 2000", 5), ("from 2000", 12)]
    assert [each.doubling_months for each in eras] == pytest.approx([12, 12], rel=0.002)


@pytest.mark.parametrize(
    ("dates", "message"),
    [(["2020-01-01"] * 9, "cannot give a trend"), ([f"01/02/{2010 + i}" for i in range(9)], "day or the month")],
)
def test_dates_that_cannot_give_a_trend_are_refused(tmp_path, dates, message):
    with pytest.raises(StokerError, match=message):
        trends(table(tmp_path, enumerate(dates, 1), "params,date", "{},{}".format))
