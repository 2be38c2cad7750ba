-- A web shop's cluster, which compresses about as real ones do. pgbench's is mostly blanks, and shrinks tenfold.
-- psql's variable `orders` sets the size: a million orders take about 0.9 GB. The same number gives the same rows.
SELECT setseed(0.5);

-- 5,000 made-up words of three to nine letters.
CREATE TABLE words (n integer, word text);
INSERT INTO words
SELECT n, left(translate(md5(n::text), '0123456789', 'eotinsrhlu'), 3 + n % 7) FROM generate_series(1, 5000) AS n;
SELECT array_agg(word ORDER BY n) AS vocabulary FROM words \gset

-- A power of random() skews a choice, so that a few customers, words, cities and products are the common ones.
CREATE TABLE orders (
    id bigint, token uuid, customer integer, created timestamptz, status text, total numeric, note text, details jsonb
);
INSERT INTO orders
SELECT
    id,
    md5(id::text)::uuid,
    power(random(), 2) * :orders / 10,
    timestamptz '2026-01-01 00:00+00' + id * interval '3 seconds' + random() * interval '1 second',
    ('{paid,shipped,delivered,returned}'::text[])[1 + (power(random(), 3) * 3)::integer],
    round((random() * 500)::numeric, 2),
    array_to_string(
        ARRAY(SELECT word[1 + (power(random(), 4) * 4999)::integer] FROM generate_series(1, 4 + id % 24)), ' '
    ),
    jsonb_build_object(
        'channel', word[1 + id % 5],
        'city', word[1 + (power(random(), 3) * 900)::integer],
        'zip', (random() * 99999)::integer,
        'session', left(md5(random()::text), 16),
        'gift', random() < 0.1
    )
FROM generate_series(1::bigint, :orders) AS id, (SELECT :'vocabulary'::text[] AS word OFFSET 0) AS vocabulary;

-- Two to eight for each order.
CREATE TABLE items (order_id bigint, line integer, product integer, quantity integer, price numeric, packed timestamptz);
INSERT INTO items
SELECT
    id,
    line,
    power(random(), 3) * 200000,
    1 + (power(random(), 4) * 9)::integer,
    round((random() * 120)::numeric, 2),
    created + random() * interval '2 days'
FROM orders, generate_series(1, 2 + (id % 7)::integer) AS line;

ALTER TABLE orders ADD PRIMARY KEY (id);
CREATE UNIQUE INDEX ON orders (token);
CREATE INDEX ON orders (customer, created);
ALTER TABLE items ADD PRIMARY KEY (order_id, line);
CREATE INDEX ON items (product);
VACUUM (FREEZE, ANALYZE);
