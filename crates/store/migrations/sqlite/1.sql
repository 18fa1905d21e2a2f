-- Each `record` is the JSON of a type in neap-model. The other columns exist to find it by.
CREATE TABLE meta (name TEXT PRIMARY KEY, value BIGINT NOT NULL) WITHOUT ROWID;
CREATE TABLE queues (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE definitions (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE versions (path TEXT, version BIGINT, record TEXT NOT NULL, PRIMARY KEY (path, version));
CREATE TABLE cursors (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE services (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE notices (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE pools (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE runtimes (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE clusters (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE cordons (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE durations (hash INTEGER PRIMARY KEY, milliseconds BIGINT NOT NULL);

CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    queue TEXT NOT NULL,
    name TEXT NOT NULL,
    state TEXT NOT NULL,
    request_key TEXT,
    record TEXT NOT NULL,
    due BIGINT,
    ended BIGINT,
    cleared BIGINT NOT NULL
);
CREATE INDEX runs_by_state ON runs (state);
CREATE INDEX runs_by_name ON runs (name);
CREATE INDEX runs_by_queue ON runs (substr(queue, 1, 200));
CREATE INDEX runs_by_due ON runs (name, due) WHERE due IS NOT NULL;
CREATE INDEX runs_by_end ON runs (cleared, ended) WHERE ended IS NOT NULL;
CREATE UNIQUE INDEX runs_by_key ON runs (request_key) WHERE request_key IS NOT NULL;

-- Apart from its run, so that a change of state does not write a large plan again.
CREATE TABLE plans (run INTEGER PRIMARY KEY, record TEXT NOT NULL);

-- A step that has no row is waiting.
CREATE TABLE steps (run BIGINT, step BIGINT, record TEXT NOT NULL, PRIMARY KEY (run, step)) WITHOUT ROWID;
CREATE TABLE attempts (run BIGINT, serial BIGINT, record TEXT NOT NULL, PRIMARY KEY (run, serial)) WITHOUT ROWID;
CREATE TABLE bookings (path TEXT PRIMARY KEY, record TEXT NOT NULL);

CREATE TABLE users (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE tokens (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE secrets (path TEXT PRIMARY KEY, record TEXT NOT NULL);

-- `refused` is who was refused: empty for a stranger, and null if the request was allowed.
CREATE TABLE audit (id INTEGER PRIMARY KEY, queue TEXT, who TEXT, refused TEXT, record TEXT NOT NULL);
CREATE INDEX audit_refusals ON audit (refused, id) WHERE refused IS NOT NULL;
