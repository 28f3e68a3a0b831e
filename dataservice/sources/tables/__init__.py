"""The readers of tables: Parquet, Arrow, Lance and those in memory."""
