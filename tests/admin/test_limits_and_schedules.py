import asyncio
from datetime import timedelta

from guild import Agent, Context, Guild, cron, event, every
from guild.admin.limits import LimitStatus
from guild.api.operations import admin_of
from guild.cli.reports.status import status_report
from tests.admin.shop import Order
from tests.support.guilds import spec_of
from tests.support.waiting import eventually


class Payer(Agent):
    @event
    async def pay(self, message: Order, ctx: Context) -> None:
        await ctx.step("pay", asyncio.sleep, 0 if message.id == "quick" else 3600, limit="bank")


class Reports(Agent):
    @every("1h")
    async def poll(self, ctx: Context) -> None:
        pass

    @cron("0 9 1 1 *", tz="UTC")
    async def yearly(self, ctx: Context) -> None:
        pass


def bank():
    spec = spec_of(payer=Payer, reports=Reports, settings={"grace": 0.1})
    return spec.model_validate({**dict(spec), "limits": {"bank": {"rate": "50/1h", "concurrency": 2}}})


async def test_a_client_without_the_file_sees_how_much_of_a_limit_is_used(redis_url, printed):
    async with Guild.run(bank(), redis_url) as guild, Guild.connect(guild.id, redis_url) as client:
        await guild.send("payer", Order(id="quick"))
        await guild.wait_idle()
        for number in range(5):
            await guild.send(f"payer/{number}", Order(id="slow"))

        async def counted():
            found = (await admin_of(client).status()).limits
            assert found == [LimitStatus("bank", "50/1h", 2, running=2, used=3, waiting=3)]
            return True

        await eventually(counted, 30)
        report = printed(status_report(await admin_of(client).status(), "bank"))
        assert "bank 2 of 2 3 of 50/1h 3" in " ".join(report.split())


async def test_a_schedule_has_a_next_time_once_it_is_hosted(redis_url, printed):
    async with Guild.connect(bank(), redis_url) as client:
        assert [each.next_at for each in (await admin_of(client).status()).schedules] == [None, None]
        async with Guild.run(bank(), redis_url):

            async def armed():
                status = await admin_of(client).status()
                return all(each.next_at for each in status.schedules) and status

            status = await eventually(armed, 30)
    poll, yearly = status.schedules
    assert (poll.method, poll.every, yearly.crons) == ("poll", 3600, ("UTC 0 9 1 1 *",))
    assert timedelta(minutes=50) < poll.next_at - status.at <= timedelta(hours=1)
    assert f"{yearly.next_at:%m-%d %H:%M}" == "01-01 09:00"
    report = " ".join(printed(status_report(status, "bank")).split())
    assert "reports.poll every 1h 20" in report
    assert "reports.yearly 0 9 1 1 * (UTC) 20" in report
