"""The effect is a row in the program's own database, written with its record."""

import os
import sqlite3

database = sqlite3.connect(os.environ["SUREFOOT_TRIAL_DIR"] + "/shop.db", isolation_level=None)
database.execute("pragma synchronous = off")
database.execute("begin immediate")
database.execute("create table if not exists credits (cents)")
database.execute("create table if not exists done (id primary key)")
if database.execute("insert or ignore into done values ('order-7')").rowcount:
    database.execute("insert into credits values (1200)")
database.execute("commit")
