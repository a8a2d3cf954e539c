"""Format 2: its migration on each kind of store, and how a store of format 1 is read without being migrated.

Until this format is released, a new column or table goes into `SQLITE`, `POSTGRES` and `READING_FORMAT_1`, and a new
column of a run's listing also into `_LISTING`. tests/upgrade/test_migration.py fails if one of them is forgotten.

Renaming `pulse` is what stops a process of format 1 that is still running. It checked the version only when it
connected, but it names that column whenever it reads or locks a stream. So it can no longer claim, create or list a
run, and cannot apply its own rules to a run that follows newer ones.
"""

_DUE_INDEXES = """
    DROP INDEX streams_by_due;
    CREATE INDEX streams_by_due ON streams (workflow, due) WHERE due IS NOT NULL AND status || '' <> 'queued';
    CREATE INDEX streams_by_lane ON streams (tenant, workflow, priority, due)
        WHERE due IS NOT NULL AND status || '' = 'queued';
"""

# The same on both, but for the names of the types.
_LIMIT_TABLES = """
    CREATE TABLE limits (name {text} PRIMARY KEY, numbers {text}){strict};

    CREATE TABLE permits (
        tenant {text}, run {text}, call {integer}, bucket {text}, name {text}, kind {text}, state {integer},
        position {integer}, expires {real}, token {text}, depth {integer}, lender {text}, callers {text}
    ){strict};
    CREATE INDEX permits_by_run ON permits (run, tenant, call);
    CREATE INDEX permits_by_state ON permits (bucket, state, position);
    CREATE INDEX permits_by_tenant ON permits (bucket, tenant, position);
    CREATE INDEX permits_by_lender ON permits (bucket, lender, position) WHERE lender <> '';
    CREATE INDEX permits_by_callers ON permits (state) WHERE callers <> '';
    CREATE INDEX permits_by_expiry ON permits (state, expires, bucket) WHERE expires IS NOT NULL;

    CREATE TABLE admissions (bucket {text}, leaves {real} NOT NULL){strict};
    CREATE INDEX admissions_by_bucket ON admissions (bucket, leaves);
    CREATE INDEX admissions_by_time ON admissions (leaves);
"""

_ALERT_TABLES = """
    CREATE TABLE handlers (
        workflow {text}, kind {text}, since {real} NOT NULL, until {real} NOT NULL, PRIMARY KEY (kind, workflow)
    ){strict};
    CREATE TABLE alerts (
        workflow {text}, kind {text}, tenant {text}, run {text}, number {integer}, time {real} NOT NULL,
        body {bytes} NOT NULL
    ){strict};
    CREATE INDEX alerts_by_handler ON alerts (workflow, kind, time);
"""
_IN_SQLITE = {
    "text": "TEXT NOT NULL",
    "integer": "INTEGER NOT NULL",
    "real": "REAL",
    "bytes": "BLOB",
    "strict": " STRICT",
}
_IN_POSTGRES = {
    "text": 'text COLLATE "C" NOT NULL',
    "integer": "bigint NOT NULL",
    "real": "float8",
    "bytes": "bytea",
    "strict": "",
}

SQLITE = f"""
    ALTER TABLE streams RENAME COLUMN pulse TO progress;
    ALTER TABLE streams ADD COLUMN priority INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE streams ADD COLUMN labels TEXT NOT NULL DEFAULT '';
    ALTER TABLE streams ADD COLUMN base INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE streams ADD COLUMN spent TEXT NOT NULL DEFAULT '';
    ALTER TABLE streams ADD COLUMN generation INTEGER NOT NULL DEFAULT 1;
    {_DUE_INDEXES}
    {(_LIMIT_TABLES + _ALERT_TABLES).format(**_IN_SQLITE)}

    -- An index of that column. SQLite has none that looks inside a value.
    CREATE TABLE labelled (label TEXT, stream INTEGER, PRIMARY KEY (label, stream)) STRICT, WITHOUT ROWID;
    CREATE TRIGGER relabel AFTER UPDATE OF labels ON streams WHEN new.labels <> old.labels BEGIN
        DELETE FROM labelled WHERE stream = old.serial AND label IN
            (SELECT key || '=' || value FROM json_each(iif(json_valid(old.labels), old.labels, NULL)));
        INSERT OR IGNORE INTO labelled SELECT key || '=' || value, new.serial
            FROM json_each(iif(json_valid(new.labels), new.labels, NULL));
    END;
"""

# Goes before each query of a format 1 store. A new column reads as its default, and a new table as empty.
READING_FORMAT_1 = """
    WITH streams AS NOT MATERIALIZED (
        SELECT *, pulse AS progress, 0 AS priority, '' AS labels, 0 AS base, '' AS spent, 1 AS generation
        FROM {schema}streams
    ),
    limits (name, numbers) AS (SELECT '', '' WHERE false),
    permits (tenant, run, call, bucket, name, kind, state, position, expires, token, depth, lender, callers)
        AS (SELECT '', '', 0, '', '', '', 0, 0, 0.0, '', 0, '', '' WHERE false),
    admissions (bucket, leaves) AS (SELECT '', 0.0 WHERE false),
    handlers (workflow, kind, since, until) AS (SELECT '', '', 0.0, 0.0 WHERE false),
    alerts (workflow, kind, tenant, run, number, time, body) AS (SELECT '', '', '', '', 0, 0.0, '' WHERE false),
    labelled (label, stream) AS (SELECT '', 0 WHERE false)
"""

# The columns that an append may set along with a head, and their defaults.
_LISTING = {
    "workflow": "''",
    "status": "''",
    "reason": "''",
    "attention": "0",
    "due": "NULL",
    "owner": "NULL",
    "fence": "0",
    "created": "0",
    "changed": "0",
    "lease_until": "0",
    "heartbeat": "0",
    "progress": "''",
    "priority": "0",
    "labels": "''",
    "base": "0",
    "spent": "''",
    "generation": "1",
}
_COLUMNS = ", ".join(_LISTING)
_OR_DEFAULTS = ", ".join(f"coalesce({name}, {default})" for name, default in _LISTING.items())
_IS_UNMOVED = (
    "name = names[i] AND tenant = tenants[i] AND space = spaces[i] AND deleted = 0 "
    "AND revision = revisions[first] - 1 AND hash = after_hashes[i]"
)

POSTGRES = f"""
    ALTER TABLE streams RENAME COLUMN pulse TO progress;
    ALTER TABLE streams ADD COLUMN priority bigint NOT NULL DEFAULT 0, ADD COLUMN labels text NOT NULL DEFAULT '';
    ALTER TABLE streams ADD COLUMN base bigint NOT NULL DEFAULT 0;
    ALTER TABLE streams ADD COLUMN spent text NOT NULL DEFAULT '';
    ALTER TABLE streams ADD COLUMN generation bigint NOT NULL DEFAULT 1;
    {_DUE_INDEXES}
    {(_LIMIT_TABLES + _ALERT_TABLES).format(**_IN_POSTGRES)}
    CREATE INDEX streams_by_label ON streams USING gin ((nullif(labels, '')::jsonb) jsonb_path_ops) WHERE labels <> '';
    -- A statement that was prepared on this function would not notice that the column has a new name.
    ALTER FUNCTION lock_streams RENAME TO lock_heads;

    -- Format 1's function, with this format's columns.
    CREATE OR REPLACE FUNCTION append_events(
        path text, is_locked boolean, tenants text[], spaces text[], names text[], kinds text[], after_hashes bytea[],
        listings text[], counts bigint[], revisions bigint[], ids text[], hashes bytea[], bodies bytea[]
    ) RETURNS integer[]
    LANGUAGE plpgsql SET enable_seqscan = off SET plan_cache_mode = force_generic_plan SET lock_timeout = '5s' AS $$
    DECLARE
        first integer;
        last integer := 0;
        moved bigint;
        serials bigint[];  -- for each record
        refused integer[] := ARRAY[]::integer[];
    BEGIN
        path := set_config('search_path', path, true);  -- given, so that a renamed schema writes to its own tables
        FOR i IN 1..cardinality(names) LOOP
            first := last + 1;
            last := last + counts[i];
            IF revisions[first] = 1 THEN
                INSERT INTO streams (tenant, space, name, kind, revision, hash, {_COLUMNS})
                    SELECT tenants[i], spaces[i], names[i], kinds[i], revisions[last], hashes[last], {_OR_DEFAULTS}
                    FROM jsonb_populate_record(NULL::streams, coalesce(listings[i], '{{}}')::jsonb)
                    ON CONFLICT (name, tenant, space) DO NOTHING RETURNING serial INTO moved;
            ELSIF listings[i] IS NULL THEN
                UPDATE streams SET revision = revisions[last], hash = hashes[last]
                    WHERE {_IS_UNMOVED} RETURNING serial INTO moved;
            ELSE
                UPDATE streams SET revision = revisions[last], hash = hashes[last],
                    ({_COLUMNS}) = (SELECT {_COLUMNS} FROM jsonb_populate_record(streams, listings[i]::jsonb))
                    WHERE {_IS_UNMOVED} RETURNING serial INTO moved;
            END IF;
            IF moved IS NULL AND is_locked THEN
                RAISE serialization_failure USING MESSAGE = 'a stream changed while it was locked';
            ELSIF moved IS NULL THEN
                refused := refused || i;
            END IF;
            FOR j IN first..last LOOP
                serials[j] := moved;
            END LOOP;
        END LOOP;
        INSERT INTO events (stream, revision, id, hash, body)
            SELECT * FROM (
                SELECT unnest(serials) AS stream, unnest(revisions), unnest(ids), unnest(hashes), unnest(bodies)
            ) AS records WHERE stream IS NOT NULL;
        RETURN refused;
    END $$
"""
