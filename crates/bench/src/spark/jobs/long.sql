-- Bound by the CPU: text, patterns, dates, decimals and a hash table, over rows that are made as they are read.
WITH visits AS (
  SELECT pmod(xxhash64(id), 50000) AS visitor,
    concat('/shop/', hex(hash(id)), '?page=', id % 97) AS address,
    timestamp_seconds(1600000000 + id % 50000000) AS moment,
    CAST(id % 10007 AS DECIMAL(10, 0)) * 0.01 AS spent
  FROM range(0, $ROWS, 1, 256)
), visitors AS (
  SELECT visitor, count(*) AS visits, sum(spent) AS spent, count_if(hour(moment) < 6) AS by_night,
    max(crc32(regexp_extract(address, '/([0-9A-F]+)[?]', 1))) AS mark
  FROM visits
  GROUP BY visitor
)
SELECT visitor % 5 AS cohort, sum(visits), sum(spent), sum(by_night), sum(mark)
FROM visitors
GROUP BY cohort
ORDER BY cohort
