"""The one reader of users' tables: logs, rates, adapters and cases."""
