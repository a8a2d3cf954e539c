-- What format 2 adds to the PostgreSQL schema. Never edit it once the format is released.

    ALTER TABLE streams RENAME COLUMN pulse TO progress;
    ALTER TABLE streams ADD COLUMN priority bigint NOT NULL DEFAULT 0, ADD COLUMN labels text NOT NULL DEFAULT '';
    ALTER TABLE streams ADD COLUMN base bigint NOT NULL DEFAULT 0;
    ALTER TABLE streams ADD COLUMN spent text NOT NULL DEFAULT '';
    ALTER TABLE streams ADD COLUMN generation bigint NOT NULL DEFAULT 1;

    DROP INDEX streams_by_due;
    CREATE INDEX streams_by_due ON streams (workflow, due) WHERE due IS NOT NULL AND status || '' <> 'queued';
    CREATE INDEX streams_by_lane ON streams (tenant, workflow, priority, due)
        WHERE due IS NOT NULL AND status || '' = 'queued';


    CREATE TABLE limits (name text COLLATE "C" NOT NULL PRIMARY KEY, numbers text COLLATE "C" NOT NULL);

    CREATE TABLE permits (
        tenant text COLLATE "C" NOT NULL, run text COLLATE "C" NOT NULL, call bigint NOT NULL, bucket text COLLATE "C" NOT NULL, name text COLLATE "C" NOT NULL, kind text COLLATE "C" NOT NULL, state bigint NOT NULL,
        position bigint NOT NULL, expires float8, token text COLLATE "C" NOT NULL, depth bigint NOT NULL, lender text COLLATE "C" NOT NULL, callers text COLLATE "C" NOT NULL
    );
    CREATE INDEX permits_by_run ON permits (run, tenant, call);
    CREATE INDEX permits_by_state ON permits (bucket, state, position);
    CREATE INDEX permits_by_tenant ON permits (bucket, tenant, position);
    CREATE INDEX permits_by_lender ON permits (bucket, lender, position) WHERE lender <> '';
    CREATE INDEX permits_by_callers ON permits (state) WHERE callers <> '';
    CREATE INDEX permits_by_expiry ON permits (state, expires, bucket) WHERE expires IS NOT NULL;

    CREATE TABLE admissions (bucket text COLLATE "C" NOT NULL, leaves float8 NOT NULL);
    CREATE INDEX admissions_by_bucket ON admissions (bucket, leaves);
    CREATE INDEX admissions_by_time ON admissions (leaves);

    CREATE TABLE handlers (
        workflow text COLLATE "C" NOT NULL, kind text COLLATE "C" NOT NULL, since float8 NOT NULL, until float8 NOT NULL, PRIMARY KEY (kind, workflow)
    );
    CREATE TABLE alerts (
        workflow text COLLATE "C" NOT NULL, kind text COLLATE "C" NOT NULL, tenant text COLLATE "C" NOT NULL, run text COLLATE "C" NOT NULL, number bigint NOT NULL, time float8 NOT NULL,
        body bytea NOT NULL
    );
    CREATE INDEX alerts_by_handler ON alerts (workflow, kind, time);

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
                INSERT INTO streams (tenant, space, name, kind, revision, hash, workflow, status, reason, attention, due, owner, fence, created, changed, lease_until, heartbeat, progress, priority, labels, base, spent, generation)
                    SELECT tenants[i], spaces[i], names[i], kinds[i], revisions[last], hashes[last], coalesce(workflow, ''), coalesce(status, ''), coalesce(reason, ''), coalesce(attention, 0), coalesce(due, NULL), coalesce(owner, NULL), coalesce(fence, 0), coalesce(created, 0), coalesce(changed, 0), coalesce(lease_until, 0), coalesce(heartbeat, 0), coalesce(progress, ''), coalesce(priority, 0), coalesce(labels, ''), coalesce(base, 0), coalesce(spent, ''), coalesce(generation, 1)
                    FROM jsonb_populate_record(NULL::streams, coalesce(listings[i], '{}')::jsonb)
                    ON CONFLICT (name, tenant, space) DO NOTHING RETURNING serial INTO moved;
            ELSIF listings[i] IS NULL THEN
                UPDATE streams SET revision = revisions[last], hash = hashes[last]
                    WHERE name = names[i] AND tenant = tenants[i] AND space = spaces[i] AND deleted = 0 AND revision = revisions[first] - 1 AND hash = after_hashes[i] RETURNING serial INTO moved;
            ELSE
                UPDATE streams SET revision = revisions[last], hash = hashes[last],
                    (workflow, status, reason, attention, due, owner, fence, created, changed, lease_until, heartbeat, progress, priority, labels, base, spent, generation) = (SELECT workflow, status, reason, attention, due, owner, fence, created, changed, lease_until, heartbeat, progress, priority, labels, base, spent, generation FROM jsonb_populate_record(streams, listings[i]::jsonb))
                    WHERE name = names[i] AND tenant = tenants[i] AND space = spaces[i] AND deleted = 0 AND revision = revisions[first] - 1 AND hash = after_hashes[i] RETURNING serial INTO moved;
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
    END $$;

    UPDATE surefoot_store SET version = 2;
