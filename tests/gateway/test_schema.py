import asyncio
import sys

from tests.support.gateways import bearer


async def test_schemathesis_finds_no_5xx_and_no_answer_that_breaks_the_schema(site, tmp_path):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{site.url}/openapi.json"),
        *("--header", f"Authorization: {bearer('alice')['Authorization']}"),
        *("--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"),
        *("--phases", "coverage,fuzzing", "--max-examples", "20", "--seed", "1"),
        *("--suppress-health-check", "all", "--request-timeout", "30"),
        # Its answer never ends.
        *("--exclude-path", "/v1/events"),
        # These refuse a user's token. tests/services tries them with a service's.
        *("--exclude-tag", "services"),
        cwd=tmp_path,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        report = (await process.communicate())[0].decode()
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0, report
    assert await site.get("alice", "/v1/me"), "The gateway still serves."
    paths = (await site.http.get("/openapi.json")).json()["paths"]
    ours = [each for path in paths.values() for each in path.values() if each.get("tags") != ["services"]]
    assert f"Tested: {len(ours) - 1}" in report, report
