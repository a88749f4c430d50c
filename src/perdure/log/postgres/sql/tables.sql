-- Every operation is one call of one function, in one statement, whose transaction never waits for
-- the client: a frozen client holds no row lock, and a pooler may pick any connection. Every call
-- can be sent twice with the effect of once.
--
-- The server keeps each function's plans. The `set` clauses pin them to the indexes, because a
-- plan made while a table was small would otherwise outlive that.

create table perdure.version as select 1 as perdure;

create sequence perdure.numbers;
create sequence perdure.fences;

-- Users' text is bytea throughout, since `text` cannot hold NUL or a lone surrogate.
create table perdure.streams (
    ref bytea primary key,  -- a hash of kind and id, which may be too long for an index
    kind text not null,
    id bytea not null,
    number bigint not null,  -- names its lines and keys, and changes when it is replaced
    generation text not null,
    seq bigint not null,
    checksum text not null,
    status text not null,
    updated bigint not null,
    due bigint,
    summary bytea not null,
    turn bigint,
    turn_ends timestamptz
) with (fillfactor = 70);
-- No index on `updated`: every append would have to write to all of them.
create index streams_by_id on perdure.streams (kind, substr(id, 1, 200));
create index streams_due on perdure.streams (kind, due) where due is not null;

create table perdure.lines (
    number bigint,
    seq bigint,
    commit_id bigint not null,
    line bytea not null,
    primary key (number, seq)
) with (toast_tuple_target = 8160);

create table perdure.keys (
    number bigint,
    hash bigint,
    seq bigint,
    primary key (number, hash, seq)
);

create table perdure.checkpoints (number bigint primary key, checkpoint bytea not null);

-- The default compression costs several times as much as all the rest of a large append.
do $$ begin
    perform from pg_settings where name = 'default_toast_compression' and 'lz4' = any(enumvals);
    if found then
        execute 'alter table perdure.lines alter line set compression lz4';
        execute 'alter table perdure.checkpoints alter checkpoint set compression lz4';
    end if;
end $$;

-- Lines that belong to no stream: one that is still being written, or an original that was kept.
create table perdure.aside (
    number bigint primary key,
    ref bytea not null,
    kept boolean not null,
    touched timestamptz not null,
    parts bigint not null
);
create index aside_by_ref on perdure.aside (ref);

-- Clients hash their local caches with this. Each erasure changes it, which makes those unreadable.
create table perdure.cache as select gen_random_uuid() as secret;

create table perdure.leases (
    ref bytea primary key,
    fence bigint not null,
    token bigint not null,
    holder text not null,
    length interval not null,
    renewed timestamptz not null
) with (fillfactor = 50);

-- Small helpers, which the server inlines. Assigning their result is cheaper than `perform`.

create function perdure.exclusively(_ref bytea) returns text language sql as $$
    select pg_advisory_xact_lock(hashtextextended(_ref::text, 0))::text
$$;

-- Stricter settings, which wait for standbys, are left as they are.
create function perdure.durably() returns text language sql as $$
    select case when current_setting('synchronous_commit') = 'off'
        then set_config('synchronous_commit', 'on', true) end
$$;

create function perdure.without_flush() returns text language sql as $$
    select set_config('synchronous_commit', 'off', true)
$$;

-- Nobody could renew while the server was down, so a restart gives every holder its time again.
create function perdure.expiry(lease perdure.leases) returns timestamptz language sql stable as $$
    select greatest(lease.renewed, pg_postmaster_start_time()) + lease.length
$$;
