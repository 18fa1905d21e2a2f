-- The day's three best products, across all regions.
SET 'execution.runtime-mode' = 'batch';
SET 'parallelism.default' = '1';
SET 'table.dml-sync' = 'true';

CREATE TABLE totals (region STRING, product INT, cents BIGINT)
WITH ('connector' = 'filesystem', 'path' = 'totals.csv', 'format' = 'csv');

CREATE TABLE best (product INT, cents BIGINT)
WITH ('connector' = 'filesystem', 'path' = 'best', 'format' = 'csv');

INSERT INTO best SELECT product, SUM(cents) AS cents FROM totals GROUP BY product ORDER BY cents DESC LIMIT 3;
