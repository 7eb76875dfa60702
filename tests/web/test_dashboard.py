"""The dashboard in Chromium. The tests share one daemon, and each adds only its own stations."""

import json
import re
import uuid
from itertools import combinations
from pathlib import Path
from urllib.parse import quote

import pandas as pd
import pytest
from playwright.sync_api import expect

from helpers.dashboard import (
    AREA,
    AREA_STATION_IDS,
    FIRST_HOUR,
    LAST_HOUR,
    OLD_HEADLINE,
    OLD_MODEL,
    create_alert,
    create_forecast,
    run_dashboard_daemon,
)
from helpers.polling import wait_until
from helpers.synthetic_data import format_hour
from helpers.web import SPECIAL_STATION_IDS, fetch_all_items
from smogcast.forecasting.networks.conv_gru_attention.features import SPAN_EDGES_HOURS
from smogcast.runtime.settings import Settings

pytestmark = pytest.mark.slow

PHONE_VIEWPORT = {"width": 360, "height": 740}
LIST_MAP_COLOURS = """() => {
  const canvas = document.querySelector("canvas");
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const pixels = new Set(new Uint32Array(data.buffer));
  return [...pixels].map((pixel) => [0, 8, 16].map((shift) => (pixel >> shift) & 255));
}"""
LAND_COLOUR, WATER_COLOUR = [0xF6, 0xF6, 0xF1], [0xD5, 0xE5, 0xF1]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, redis_url):
    settings = Settings(kafka=None, redis=redis_url, topic_prefix=f"test-{uuid.uuid4().hex}")
    with run_dashboard_daemon(settings, tmp_path_factory.mktemp("dashboard")) as running:
        yield running


@pytest.fixture
def open_page(daemon, page):
    return lambda address="": page.goto(f"{daemon.url}#/{address}")


def download_csv(page, button_name):
    with page.expect_download() as download:
        page.get_by_role("button", name=button_name, exact=True).click()
    assert Path(download.value.path()).read_bytes().startswith(b"\xef\xbb\xbf")
    return pd.read_csv(download.value.path())


def patch_response(page, path, **changes):
    """Replace top-level fields in the responses of an API route."""

    def fulfill_request(route):
        route.fulfill(json=route.fetch().json() | changes)

    page.route(f"**/api/v1/{path}?*", fulfill_request)


def assert_no_overlap(locator):
    boxes = locator.evaluate_all(
        "(nodes) => nodes.map((node) => [node.textContent, node.getBoundingClientRect().toJSON()])"
    )
    assert len(boxes) > 3
    for (first_text, first), (second_text, second) in combinations(boxes, 2):
        width = min(first["right"], second["right"]) - max(first["left"], second["left"])
        height = min(first["bottom"], second["bottom"]) - max(first["top"], second["top"])
        assert min(width, height) <= 0, (first_text, second_text)


def test_live_reranking_keeps_focus_on_the_same_station(daemon, page, open_page):
    daemon.publish(create_forecast("rank a", 30), create_forecast("rank b", 20))
    open_page()
    page.get_by_role("searchbox").fill("RANK")
    expect(page.locator("tbody th")).to_have_text(["rank a", "rank b"])
    page.get_by_role("link", name="rank b").focus()
    daemon.publish(create_forecast("rank b", 90, 90, hour=LAST_HOUR + 1))
    expect(page.locator("tbody th")).to_have_text(["rank b", "rank a"])
    expect(page.get_by_role("link", name="rank b")).to_be_focused()
    expect(page.get_by_role("searchbox")).to_have_value("RANK")


def test_station_past_midnight_is_ranked_by_the_networks_date(daemon, page, open_page):
    daemon.publish(
        create_forecast("midnight late", 5, 40),
        create_forecast("midnight early", 20, 300, hour=LAST_HOUR + 1),
    )
    open_page("?search=midnight")
    expect(page.locator("th.tomorrow")).to_contain_text("Fri 6 Mar")
    expect(page.locator("tbody th")).to_have_text(["midnight late", "midnight early"])
    expect(page.locator("td.tomorrow .muted")).to_have_text(["PM2.5 40 µg/m³", "PM2.5 20 µg/m³"])
    page.get_by_role("link", name="midnight early").click()
    expect(page.locator(".day h2")).to_have_text(["Tomorrow Fri 6 Mar", "Sat 7 Mar"])


def test_back_restores_list_page_scroll_position_and_focus(page, open_page):
    page.set_viewport_size(PHONE_VIEWPORT)
    open_page("?order=name")
    page.get_by_role("button", name="Next").click()
    expect(page.locator(".pagination")).to_contain_text("26–")
    link = page.get_by_role("link", name="sudden")
    link.focus()
    scroll_position = page.evaluate("scrollY")
    assert scroll_position > 0
    link.press("Enter")
    expect(page.locator("h1")).to_have_text("sudden")
    page.go_back()
    expect(link).to_be_focused()
    assert page.evaluate("scrollY") == scroll_position


def test_changing_index_clears_category_filter(page, open_page):
    open_page("?level=5&index=us-epa-2024")
    active_filters = page.locator(".filter-button[aria-pressed=true]")
    expect(active_filters).to_contain_text("Hazardous")
    page.get_by_label("Air-quality index").select_option("who-2021")
    expect(page.locator("tbody tr")).to_have_count(25)
    expect(active_filters).to_have_count(0)
    assert page.url.endswith("#/?index=who-2021")
    page.go_back()
    expect(active_filters).to_contain_text("Hazardous")


def test_chip_is_index_value_and_concentration_matches_its_band(daemon, page, open_page):
    daemon.publish(create_forecast("boundary", 14.7, 15.3))
    open_page("station?id=boundary")
    expect(page.locator(".day .chip")).to_have_text(["61", "63"])
    page.get_by_label("Air-quality index").select_option("who-2021")
    expect(page.locator(".day .rating")).to_have_text(
        [
            "Within the guidelinePM2.5 15 µg/m³, daily mean",
            "Above the guidelinePM2.5 15.3 µg/m³, daily mean",
        ]
    )


def test_china_2026_rates_the_present_by_the_last_hour(page, open_page):
    open_page("station?id=sudden&index=china-2026")
    expected = "250Heavily pollutedPM2.5 200 µg/m³, last hour"
    expect(page.locator(".tile .rating").first).to_have_text(expected)


def test_clean_day_headline_names_the_categories(page, open_page):
    patch_response(page, "stations", by_level=[9, 3, 0, 0, 0, 0])
    open_page()
    expect(page.get_by_role("heading", name="at 12 stations")).to_have_text(
        "Tomorrow: good to moderate at 12 stations"
    )


def test_worst_pollutant_sets_the_index_and_each_can_be_selected(daemon, page, open_page):
    daemon.publish(create_forecast("ozone", 5), create_forecast("ozone", 190, pollutant="o3"))
    open_page("?search=ozone")
    expect(page.locator("td.tomorrow")).to_contain_text("UnhealthyO₃ 190 µg/m³")
    page.get_by_role("button", name="PM2.5").click()
    expect(page.locator("td.tomorrow")).to_contain_text("GoodPM2.5 5 µg/m³")
    page.get_by_role("link", name="ozone").click()
    expect(page.locator(".sub-index-table tbody strong")).to_have_text(["PM2.5", "O₃"])
    page.get_by_role("button", name="O₃").click()
    expect(page.locator(".readout")).to_contain_text("forecast 190")
    assert "pollutant=o3" in page.url
    assert set(download_csv(page, "Forecast CSV")["pollutant"]) == {"o3"}


def test_area_shows_outlook_stations_and_bulletin(daemon, page, open_page):
    days = daemon.client.get("areas/outlook", params={"area": AREA}).json()["days"]
    open_page("areas")
    expect(page.locator(".day .chip")).to_have_text([str(day["value"]) for day in days])
    page.get_by_role("link", name=AREA).click()
    expect(page.locator("h1")).to_have_text(AREA)
    page.get_by_role("button", name="Station", exact=True).click()
    expect(page.locator(".stations tbody th")).to_have_text(AREA_STATION_IDS)
    page.get_by_role("link", name="Bulletin of Thu 5 Mar").click()
    page.wait_for_url("**/api/v1/bulletins/**")
    expect(page.locator("h1")).to_contain_text(AREA)


def test_bulletin_link_saves_the_page_if_a_token_is_in_use(page, open_page):
    page.add_init_script("sessionStorage.token = 'a-token'")
    open_page("areas")
    with page.expect_download() as download:
        page.get_by_role("link", name="Bulletin of").click()
    assert "Bay/&lt;b&gt;市" in Path(download.value.path()).read_text()


def test_overview_csv_has_all_stations_with_probability_limit_and_index(page, open_page):
    open_page()
    expect(page.locator("tbody tr")).to_have_count(25)
    table = download_csv(page, "CSV").set_index("station")
    assert {"顺义", "'=1+1", "site 25"} < set(table.index)
    assert table.loc["site 3", ["index", "tomorrow_limit"]].tolist() == ["us-epa-2024", 35.4]
    assert 0 <= table.loc["site 3", "tomorrow_probability"] <= 1


def test_map_has_coasts_and_keeps_a_station_in_view_when_zoomed(page, open_page):
    open_page()
    expect(page.locator("canvas")).to_be_visible()
    wait_until(lambda: WATER_COLOUR in page.evaluate(LIST_MAP_COLOURS))
    assert LAND_COLOUR in page.evaluate(LIST_MAP_COLOURS)
    for _ in range(3):
        page.get_by_role("button", name="Zoom in").click()
        # Only markers have saturated colours.
        assert any(max(rgb) - min(rgb) > 90 for rgb in page.evaluate(LIST_MAP_COLOURS))
    zoomed_url = page.url
    assert "view=" in zoomed_url
    page.locator("canvas").press("ArrowLeft")
    assert page.url != zoomed_url


def test_map_follows_search_and_opens_station_by_its_name(page, open_page):
    open_page("?view=10_10_500")
    page.get_by_role("searchbox").fill("silent")
    expect(page.locator("tbody tr")).to_have_text([re.compile(r"^silent\?StaleNo forecast since")])
    box = page.locator("canvas").bounding_box()
    # The only marker is at the centre, with a radius of 14 px, and its name is to its right.
    page.locator("canvas").click(position={"x": box["width"] / 2 + 32, "y": box["height"] / 2})
    expect(page.locator("main .notice")).to_contain_text("The air here is not known")
    expect(page.locator(".day")).to_have_count(0)


def test_earlier_forecast_sets_tiles_readout_table_and_csv(daemon, page, open_page):
    query = {"station": "site 3", "origin": format_hour(FIRST_HOUR)}
    rated = daemon.client.get("forecasts/rated", params=query).json()
    open_page("station?id=site+3")
    expect(page.locator("path.outcome")).to_have_attribute("d", "")
    page.get_by_label("Hour on the chart").press("ArrowRight")
    slider = page.get_by_label("Earlier forecasts")
    expect(slider).to_be_enabled()
    slider.press("Home")

    expect(page.locator("main")).to_contain_text("Forecast from Wed 4 Mar 2020, 21:00earlier")
    expect(page.locator(".tile:has(.chip) h2")).to_have_text(["Wed 4 Mar", "Thu 5 Mar"])
    expect(page.locator(".day .chip")).to_have_text([str(day["value"]) for day in rated["days"]])
    medians = rated["forecast"]["quantiles"]["q50"]
    median = int(medians[LAST_HOUR + 1 - FIRST_HOUR] + 0.5)
    expect(page.locator(".readout")).to_contain_text(f"6 Mar 2020, 01:00 · forecast {median} (")
    assert page.locator("path.outcome").get_attribute("d").count("M") == LAST_HOUR - FIRST_HOUR
    cell_texts = page.locator(".exceedance-table tbody td:last-child").all_inner_texts()
    percentages = [int(text.strip("<>%\n")) / 100 for text in cell_texts]
    assert percentages == pytest.approx(rated["days"][1]["chances"], abs=0.01)
    table = download_csv(page, "Forecast CSV")
    assert set(table["origin"]) == {query["origin"]}
    assert table["q50"].tolist() == medians
    assert table["day_mean_q50"][0] == rated["days"][0]["concentration"]


def test_phone_steps_through_forecasts_and_address_restores_one(page, open_page):
    page.set_viewport_size(PHONE_VIEWPORT)
    open_page("station?id=site+3")
    expect(page.get_by_label("Earlier forecasts")).to_be_enabled()
    assert page.get_by_label("Earlier forecasts").bounding_box()["width"] > 280
    page.get_by_role("button", name="Earlier").focus()
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    heading = page.get_by_role("heading", name="Forecast from")
    expect(heading).to_contain_text("Thu 5 Mar 2020, 21:00")
    assert f"origin={quote(format_hour(LAST_HOUR - 2))}" in page.url
    page.reload()
    expect(heading).to_contain_text("Thu 5 Mar 2020, 21:00")
    page.get_by_role("button", name="Latest").click()
    expect(heading).to_contain_text("23:00latest")
    assert "origin" not in page.url


def test_origin_without_a_forecast_shows_no_other_forecast(page, open_page):
    open_page(f"station?id=site+3&origin={format_hour(1)}")
    expect(page.locator("main")).to_contain_text("The archive has no forecast from this time")
    expect(page.locator(".day, path.median")).to_have_count(0)


def test_keyboard_reads_chart_values(page, open_page):
    open_page("station?id=sudden")
    chart = page.get_by_role("slider", name="Hour on the chart")
    chart.press("ArrowLeft")
    expected = "Hour to Thu 5 Mar 2020, 23:00 · measured 200 µg/m³"
    expect(chart).to_have_attribute("aria-valuetext", expected)
    chart.press("End")
    expect(page.locator(".readout")).to_contain_text("Sat 7 Mar 2020, 23:00 · forecast")


@pytest.mark.parametrize("width", [360, 800, 1380])
def test_chart_labels_do_not_overlap(page, open_page, width):
    page.set_viewport_size({"width": width, "height": 900})
    open_page("station?id=site+3")
    expect(page.locator("path.median")).to_have_attribute("d", re.compile(r"^M[^L]*(L[^L]+){47}$"))
    assert_no_overlap(page.locator(".plot text"))
    assert_no_overlap(page.locator(".axis-label, .max-label"))


def test_attention_cards_use_the_forecasts_spans(daemon, page, open_page):
    attention = {"variables": {"pm25": 0.6, "weather_forecast": 0.4}, "time": [0.25, 0.75]}
    daemon.publish(
        create_forecast("spans", 30, attention=attention | {"time_edges": [96, 5, 0]}),
        create_forecast("hourly", 30, model="att-bilstm-0", attention={"time": [1 / 48] * 48}),
    )
    columns = page.locator(".column-chart > div")
    open_page("station?id=spans")
    expect(page.locator(".bar-chart")).to_contain_text("Weather forecast")
    expect(columns.first).to_have_attribute("title", "4 d to 5 h before: 25%")
    open_page("station?id=hourly")
    expect(columns.last).to_have_attribute("title", "2 h to 0 h before: 4%")
    open_page("station?id=site+3")
    expect(page.get_by_role("img", name=re.compile(r"^Nearby: \d+%"))).to_be_visible()
    expect(page.get_by_role("img", name="W, out to 150 km: no station", exact=True)).to_be_visible()
    default_edges = page.evaluate("import('./attention.js').then((module) => module.SPAN_EDGES)")
    assert default_edges == list(SPAN_EDGES_HOURS)


def test_24_hour_horizon_has_no_tomorrow(daemon, page, open_page):
    fields = json.loads(create_forecast("short", 30).value)
    quantiles = {name: values[:24] for name, values in fields["quantiles"].items()}
    daily = {"timezone": "Asia/Shanghai", "dates": fields["daily"]["dates"][:1]}
    daily["quantiles"] = {name: values[:1] for name, values in quantiles.items()}
    daemon.publish(create_forecast("short", 30, quantiles=quantiles, daily=daily))
    open_page("?search=short")
    expect(page.locator("td.tomorrow")).to_have_text("–")
    expect(page.locator(".stations thead")).to_contain_text("Next 24 h")
    page.get_by_role("link", name="short").click()
    expect(page.locator(".day h2")).to_have_text(["Today Thu 5 Mar"])


def test_open_alert_shows_severity_remaining_days_and_latest_forecast(daemon, page, open_page):
    daemon.publish(create_forecast("episode", 60, 7))
    for station in ("newest a", "newest b"):  # Two stations move the event time to Friday.
        daemon.publish(create_forecast(station, 20, 20, hour=LAST_HOUR + 1))
    daemon.bus.send([create_alert("episode", LAST_HOUR - 71, LAST_HOUR + 49)])
    open_page("alerts")
    item = page.locator("li", has_text="episode:")
    expect(item.get_by_role("link")).to_have_text(
        "episode: alert for “Unhealthy for sensitive groups” or worse, PM2.5 above 35.4 µg/m³, "
        "Fri 6 Mar to Sat 7 Mar"
    )
    expect(item.get_by_text(OLD_HEADLINE)).to_be_hidden()
    expected = ["154", "39"]
    expect(item.locator(".chip")).to_have_text(expected)
    item.get_by_role("link").click()
    expect(page.locator(".day .chip")).to_have_text(expected)
    page.get_by_label("Air-quality index").select_option("china-2012")
    expect(page.locator("li a")).to_contain_text("or worse (US AQI (2024))")
    page.get_by_text("Last message").press("Enter")
    expect(page.get_by_text(OLD_HEADLINE)).to_be_visible()


@pytest.mark.parametrize("address", ["alerts", "alerts?history"])
def test_alert_whose_period_has_ended_is_tagged_over(daemon, page, open_page, address):
    daemon.bus.send([create_alert("ended", LAST_HOUR - 71, LAST_HOUR - 23)])
    open_page(address)
    expect(page.locator("li:has(a[href$=ended]) .tag")).to_have_text("over")


def test_shrinking_list_moves_to_its_last_page(daemon, page, open_page):
    def send_alerts(status):
        names = (f"shrinking {number}" for number in range(30))
        daemon.bus.send([create_alert(name, LAST_HOUR, LAST_HOUR + 25, status) for name in names])

    daemon.bus.send([create_alert("remaining", LAST_HOUR, LAST_HOUR + 25)])
    send_alerts("raised")
    open_page("alerts")
    page.get_by_role("button", name="Next").click()
    expect(page.locator(".pagination")).to_contain_text("26–")
    assert "offset=25" in page.url
    send_alerts("cleared")
    expect(page.locator(".pagination")).to_have_count(0)
    expect(page.get_by_role("link", name="remaining:")).to_be_visible()
    assert "offset" not in page.url


def test_alerts_page_reports_a_stopped_alerter(page, open_page):
    open_page("alerts")
    expect(page.locator("h1")).to_contain_text("Open alerts")
    expect(page.locator("main .notice")).to_have_count(0)
    patch_response(page, "activity", alerter_running=False)
    expect(page.locator("main .notice")).to_contain_text("No alerter is running")


def test_hung_server_is_reported_until_it_answers(page, open_page):
    page.clock.install()
    open_page("api")
    expect(page.locator(".route").first).to_be_visible()
    with page.expect_request("**/api/v1/activity?*"):
        page.route("**/api/v1/activity?*", lambda route: None)

    def is_reported():
        page.clock.fast_forward(30_000)
        return page.get_by_text("The server is not answering").is_visible()

    wait_until(is_reported, 15)
    page.unroute_all(behavior="ignoreErrors")
    expect(page.get_by_role("status")).to_be_hidden()


@pytest.mark.parametrize("pm25", [12, 99_999])
def test_first_reading_is_shown_with_the_reason_for_no_forecast(daemon, page, open_page, pm25):
    reading = {"station": f"newcomer-{pm25}", "time": format_hour(LAST_HOUR), "pm25": pm25}
    daemon.client.post("readings", json=reading).raise_for_status()
    open_page(f"?search=newcomer-{pm25}")
    expect(page.locator("td.unrated")).to_contain_text("Waiting for readings")
    page.get_by_role("link", name="newcomer").click()
    expect(page.locator("main .notice")).to_contain_text("first reading awaits confirmation")


def test_noisy_station_does_not_hide_other_rejections(daemon, page, open_page):
    readings = [
        {"station": "<b>", "time": format_hour(LAST_HOUR - 1), "pm25": 10},
        {"station": "<b>", "time": format_hour(LAST_HOUR), "pm25": 99_999},
    ]
    readings += [{"station": "noisy", "time": "2150-01-01T00:00:00Z", "pm25": 1}] * 60
    daemon.client.post("readings", json=readings).raise_for_status()
    open_page("rejected")
    link = page.get_by_role("link", name="All 60 from noisy")
    expect(link).to_have_count(3)
    expect(page.locator("li", has_text='"<b>"')).to_contain_text(
        re.compile(r"pm25=99999 is outside \[.+\] µg/m³")
    )
    link.first.click()
    expect(page.locator(".pagination")).to_contain_text("1–50 of 60")


def test_models_headline_is_the_champions_own_score(daemon, page, open_page):
    (version,) = fetch_all_items(daemon.client, "models")
    scores = {score["group"]: score["mae"] for score in fetch_all_items(daemon.client, "skill")}
    assert scores[OLD_MODEL] > 3 * scores[version["name"]]
    open_page("models")
    expect(page.locator(".page-header")).to_contain_text(f"The champion, {version['name']}")
    expect(page.locator(".stat-value").first).to_have_text(f"{scores[version['name']]:.1f} µg/m³")
    expect(page.locator("path.baseline")).to_be_visible()
    reason = fetch_all_items(daemon.client, "models/decisions")[0]["reason"]
    expect(page.locator("li").first).to_contain_text(reason)
    open_page(f"models?model={OLD_MODEL}")
    expect(page.locator(".stat-value").first).to_have_text(f"{scores[OLD_MODEL]:.1f} µg/m³")


def test_api_page_has_an_example_that_the_api_accepts(daemon, page):
    page.goto(f"{daemon.url}docs")
    command = page.locator(".route pre", has_text=f"{daemon.url}api/v1/readings").inner_text()
    body = json.loads(re.search(r"-d '(.+)'", command)[1])
    assert daemon.client.post("readings", json=body).status_code == 202


def test_special_station_ids_are_rendered_as_text(page, open_page):
    for name in SPECIAL_STATION_IDS:
        open_page()
        page.get_by_role("searchbox").fill(name)
        expect(page.locator(".stations tbody th")).to_have_text([name])
        page.get_by_role("link", name=name, exact=True).click()
        expect(page.locator("h1")).to_have_text(name)
        expect(page.locator("path.median")).to_be_visible()
        expect(page.locator("main :is(script, img, b)")).to_have_count(0)
        assert page.title() == f"{name} · smogcast"


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_page_fits_phone_viewport(page, open_page, scheme):
    page.set_viewport_size(PHONE_VIEWPORT)
    page.emulate_media(color_scheme=scheme)
    ready_selectors = {
        "": "canvas",
        "station?id=site+3": ".stat-value",
        "areas": ".area-card",
        f"area?name={quote(AREA)}": ".sub-index-table",
        "alerts?history": "li",
        "models": "path.baseline",
        "rejected": "h1:text('Rejected')",
        "api": ".route",
    }
    for address, selector in ready_selectors.items():
        open_page(address)
        expect(page.locator(selector).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360, address
        expect(page.get_by_role("status")).to_be_hidden()
    red = page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
    assert (red < 128) == (scheme == "dark")
