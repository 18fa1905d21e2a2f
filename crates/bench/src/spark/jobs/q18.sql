-- After question 18 of TPC-H, a benchmark of the Transaction Processing Performance Council (TPC).
-- A subquery with a group for every order: the dearest orders of more than 300 units, and who placed them.
WITH large AS (SELECT l_orderkey FROM lineitem GROUP BY l_orderkey HAVING sum(l_quantity) > 300)
SELECT c_name, c_custkey, o_orderkey, o_orderdate, o_totalprice, sum(l_quantity)
FROM orders
JOIN customer ON c_custkey = o_custkey
JOIN lineitem ON l_orderkey = o_orderkey
WHERE o_orderkey IN (SELECT * FROM large)
GROUP BY ALL
ORDER BY o_totalprice DESC, o_orderdate
LIMIT 100
