-- After question 1 of TPC-H, a benchmark of the Transaction Processing Performance Council (TPC).
-- One scan with many aggregates: what was shipped up to 90 days before the end, by flag and status.
WITH shipped AS (
  SELECT *, l_extendedprice * (1 - l_discount) AS net
  FROM lineitem
  WHERE l_shipdate <= date_sub(DATE '1998-12-01', 90)
)
SELECT l_returnflag, l_linestatus, sum(l_quantity), sum(l_extendedprice), sum(net), sum(net * (1 + l_tax)),
  avg(l_quantity), avg(l_extendedprice), avg(l_discount), count(*)
FROM shipped
GROUP BY l_returnflag, l_linestatus
ORDER BY l_returnflag, l_linestatus
