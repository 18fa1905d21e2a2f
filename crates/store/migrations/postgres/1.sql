-- Each `record` is the JSON of a type in neap-model. The other columns exist to find it by.
CREATE TABLE meta (name TEXT PRIMARY KEY, value BIGINT NOT NULL);
CREATE TABLE queues (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE definitions (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE pools (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE runtimes (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE clusters (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE cordons (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE durations (hash BIGINT PRIMARY KEY, milliseconds BIGINT NOT NULL);

CREATE TABLE runs (
    id BIGINT PRIMARY KEY,
    queue TEXT NOT NULL,
    name TEXT NOT NULL,
    state TEXT NOT NULL,
    request_key TEXT,
    record TEXT NOT NULL
);
CREATE INDEX runs_by_state ON runs (state, id);
CREATE INDEX runs_by_name ON runs (name, id);
CREATE UNIQUE INDEX runs_by_key ON runs (request_key) WHERE request_key IS NOT NULL;

-- Apart from its run, so that a change of state does not write a large plan again.
CREATE TABLE plans (run BIGINT PRIMARY KEY, record TEXT NOT NULL);

-- A step that has no row is waiting.
CREATE TABLE steps (run BIGINT, step BIGINT, state TEXT NOT NULL, PRIMARY KEY (run, step));
CREATE TABLE attempts (run BIGINT, serial BIGINT, record TEXT NOT NULL, PRIMARY KEY (run, serial));
CREATE TABLE bookings (path TEXT PRIMARY KEY, record TEXT NOT NULL);

CREATE TABLE users (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE tokens (path TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE secrets (path TEXT PRIMARY KEY, record TEXT NOT NULL);

-- `refused` is who was refused: empty for a stranger, and null if the request was allowed.
CREATE TABLE audit (id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY, queue TEXT, who TEXT, refused TEXT, record TEXT NOT NULL);
CREATE INDEX audit_refusals ON audit (refused, id) WHERE refused IS NOT NULL;
