"""What an operator asks of a guild. The command line and the console only draw these results."""

from guild.admin.queries import Admin

__all__ = ["Admin"]
