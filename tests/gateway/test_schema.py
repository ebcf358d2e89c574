from tests.support.gateways import bearer


async def test_schemathesis_finds_no_5xx_and_no_answer_that_breaks_the_schema(site, tmp_path):
    # The events never end. The services' routes refuse a user, so tests/services tries those.
    left_out = "--exclude-path", "/v1/events", "--exclude-tag", "services"
    report = await site.fuzz(bearer("alice"), tmp_path, *left_out)
    assert await site.get("alice", "/v1/me"), "The gateway still serves."
    paths = (await site.http.get("/openapi.json")).json()["paths"]
    ours = [each for path in paths.values() for each in path.values() if each.get("tags") != ["services"]]
    assert f"Tested: {len(ours) - 1}" in report, report
