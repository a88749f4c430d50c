-- Every operation is one call of one function, and so one transaction that never waits for the
-- client: a frozen client holds no row lock, and a pooler may pick any connection. Every call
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

-- Lines that belong to no stream: one that is still being written, or an original that was kept.
create table perdure.aside (
    number bigint primary key,
    ref bytea not null,
    kept boolean not null,
    touched timestamptz not null,
    parts bigint not null
);
create index aside_by_ref on perdure.aside (ref);

create table perdure.leases (
    ref bytea primary key,
    fence bigint not null,
    token bigint not null,
    holder text not null,
    length interval not null,
    renewed timestamptz not null
) with (fillfactor = 50);

-- Small helpers, which the server inlines.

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

-- Reading

-- The first row is the stream's number and "generation seq checksum". Then come about `_size`
-- bytes of lines from `_first` towards `_last`. There is no row at all if there is no such
-- stream, or if a position is given that is not in it.
create function perdure.read(
    _ref bytea, _generation text, _seq bigint, _checksum text,
    _first bigint, _last bigint, _size bigint, out n bigint, out data bytea
) returns setof record language plpgsql stable
set enable_seqscan = off set enable_sort = off set plan_cache_mode = force_generic_plan as $$
declare
    head record;
begin
    select number, generation, seq, checksum into head from perdure.streams where ref = _ref;
    if not found or head.generation <> _generation or head.seq < _seq
        or head.seq = _seq and head.checksum <> _checksum then
        return;
    end if;
    if head.seq > _seq then
        perform from perdure.lines where number = head.number and seq = _seq
            and substr(line, length(line) - 18, 16) = _checksum::bytea;
        if not found then return; end if;
    end if;
    n := head.number;
    data := convert_to(concat_ws(' ', head.generation, head.seq, head.checksum), 'UTF8');
    return next;
    if _last < _first then
        for n, data in select seq, line from perdure.lines
            where number = head.number and seq between _last and _first order by seq desc
        loop
            return next;
            _size := _size - length(data);
            exit when _size <= 0;
        end loop;
    elsif _first <= head.seq then
        for n, data in select seq, line from perdure.lines
            where number = head.number and seq between _first and _last order by seq
        loop
            return next;
            _size := _size - length(data);
            exit when _size <= 0;
        end loop;
    end if;
end $$;

-- Null if the stream was replaced or deleted.
create function perdure.find(_ref bytea, _generation text, _seq bigint, _hash bigint)
returns text language plpgsql stable
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    return (
        select array_to_string(array(
            select k.seq from perdure.keys k
            where k.number = s.number and k.hash = _hash and k.seq <= _seq order by k.seq
        ), ' ')
        from perdure.streams s where ref = _ref and generation = _generation and s.seq >= _seq
    );
end $$;

create function perdure.ends(_refs bytea[]) returns setof text language plpgsql stable
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    return query
        select (select concat_ws(' ', generation, seq, checksum) from perdure.streams where ref = r)
        from unnest(_refs) r;
end $$;

create function perdure.due(_kind text, _now bigint) returns setof bytea language plpgsql stable
set enable_seqscan = off set enable_sort = off set plan_cache_mode = force_generic_plan as $$
begin
    return query select summary from perdure.streams where kind = _kind and due <= _now order by due;
end $$;

-- Planned for each call, since most of the conditions are absent from most calls.
create function perdure.summaries(
    _kind text, _prefix bytea, _statuses bytea[], _fragments bytea[], _since bigint,
    _after_updated bigint, _after_id bytea, _limit bigint
) returns setof bytea language plpgsql stable set plan_cache_mode = force_custom_plan set jit = off
as $$
begin
    return query select summary from perdure.streams
    where kind = _kind and updated >= _since
        and (_prefix = '' or substr(id, 1, length(_prefix)) = _prefix and substr(id, 1, 200)
            between substr(_prefix, 1, 200) and substr(_prefix, 1, 200) || decode('ff', 'hex'))
        and (_statuses = '{}' or convert_to(status, 'UTF8') = any(_statuses))
        and (_fragments = '{}'
            or not exists(select from unnest(_fragments) f where position(f in summary) = 0))
        and (_after_id is null or (updated, id) < (_after_updated, _after_id))
    order by updated desc, id desc limit _limit;
end $$;

-- Writing. The answer is 'done', or why not: 'moved', 'replaced', 'wait' or 'fenced'.

-- The lock keeps a takeover waiting until the caller's write is committed.
create function perdure.is_fenced(_lease bytea, _fence bigint, _token bigint)
returns boolean language plpgsql as $$
begin
    perform from perdure.leases where ref = _lease and fence = _fence and token = _token for share;
    return not found;
end $$;

create function perdure.has_landed(_number bigint, _seq bigint, _commit bigint)
returns boolean language plpgsql as $$
begin
    perform from perdure.lines where number = _number and seq = _seq and commit_id = _commit;
    return found;
end $$;

create function perdure.put(
    _number bigint, _first bigint, _commit bigint, _lines bytea[], _hashes bigint[], _seqs bigint[]
) returns boolean language plpgsql as $$
begin
    insert into perdure.lines
    select _number, _first + generate_series(0, cardinality(_lines) - 1), _commit, unnest(_lines);
    if _hashes <> '{}' then
        insert into perdure.keys select _number, unnest(_hashes), unnest(_seqs);
    end if;
    return perdure.durably() is null;
end $$;

create function perdure.erase(_number bigint) returns void language plpgsql as $$
begin
    delete from perdure.aside where number = _number;
    delete from perdure.lines where number = _number;
    delete from perdure.keys where number = _number;
    delete from perdure.checkpoints where number = _number;
end $$;

create function perdure.append(
    _ref bytea, _generation text, _seq bigint, _checksum text, _turn bigint,
    _lease bytea, _fence bigint, _token bigint,
    _commit bigint, _lines bytea[], _hashes bigint[], _seqs bigint[],
    _new_checksum text, _status text, _updated bigint, _due bigint, _summary bytea
) returns text language plpgsql
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    fenced boolean := _lease is not null and perdure.is_fenced(_lease, _fence, _token);
    _number bigint;
    head record;
begin
    update perdure.streams set seq = _seq + cardinality(_lines), checksum = _new_checksum,
        status = _status, updated = _updated, due = _due, summary = _summary, turn = null
    where ref = _ref and generation = _generation and seq = _seq and checksum = _checksum
        and not fenced and (turn is null or turn = _turn or turn_ends < clock_timestamp())
    returning number into _number;
    if found then
        found := perdure.put(_number, _seq + 1, _commit, _lines, _hashes, _seqs);
        return 'done';
    end if;
    select number, generation, seq, checksum into head from perdure.streams where ref = _ref;
    return case
        when perdure.has_landed(head.number, _seq + 1, _commit) then 'done'
        when fenced then 'fenced'
        when head.generation is distinct from _generation then 'replaced'
        when head.seq = _seq and head.checksum = _checksum then 'wait'
        else 'moved' end;
end $$;

-- Store a part of a large stream, which nobody sees until `publish`. Returns the number to go on
-- with, or null if another writer has published first. Parts left by the dead go after a day.
create function perdure.stage(
    _ref bytea, _number bigint, _part bigint, _first bigint,
    _commit bigint, _lines bytea[], _hashes bigint[], _seqs bigint[]
) returns bigint language plpgsql set enable_seqscan = off set jit = off as $$
begin
    if _number is null then
        perform perdure.erase(number) from (
            select number from perdure.aside
            where not kept and touched < clock_timestamp() - interval '1 day' for update skip locked
        ) abandoned;
        _number := nextval('perdure.numbers');
        insert into perdure.aside values (_number, _ref, false, clock_timestamp(), 0);
    end if;
    update perdure.aside set touched = clock_timestamp(), parts = _part + 1
    where number = _number and parts = _part;
    if found then
        perform perdure.put(_number, _first, _commit, _lines, _hashes, _seqs);
    end if;
    return (select number from perdure.aside where number = _number);
end $$;

create function perdure.unstage(_number bigint) returns void language plpgsql
set enable_seqscan = off as $$
begin
    perform perdure.erase(number)
    from (select number from perdure.aside where number = _number and not kept for update) staged;
end $$;

-- Take the stream away, with all that was set aside for it unless `_keep`.
create function perdure.retire(_ref bytea, _keep boolean)
returns void language plpgsql as $$
declare
    old bigint;
begin
    delete from perdure.streams where ref = _ref returning number into old;
    if found then
        insert into perdure.aside values (old, _ref, true, clock_timestamp(), 0);
    end if;
    for old in select number from perdure.aside
        where ref = _ref and not (kept and _keep) for update
    loop
        perform perdure.erase(old);
    end loop;
end $$;

-- Create the stream if `_stamp` is null, and otherwise replace it.
create function perdure.publish(
    _ref bytea, _kind text, _id bytea, _generation text, _stamp text, _keep boolean,
    _lease bytea, _fence bigint, _token bigint, _number bigint, _first bigint,
    _commit bigint, _lines bytea[], _hashes bigint[], _seqs bigint[],
    _checksum text, _status text, _updated bigint, _due bigint, _summary bytea
) returns text language plpgsql
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    fenced boolean := _lease is not null and perdure.is_fenced(_lease, _fence, _token);
    old record;
begin
    perform pg_advisory_xact_lock(hashtextextended(_ref::text, 0));  -- there may be no row to lock
    select number, seq into old from perdure.streams where ref = _ref for update;
    if found and perdure.has_landed(old.number, 0, _commit) then return 'done'; end if;
    if fenced then return 'fenced'; end if;
    if old.number || ':' || old.seq is distinct from _stamp then return 'moved'; end if;
    if _number is not null then
        delete from perdure.aside where number = _number;
        if not found then return 'moved'; end if;
    end if;
    _number := coalesce(_number, nextval('perdure.numbers'));
    perform perdure.retire(_ref, _keep);
    -- Under a stricter isolation level, the clause turns a lost race into an error to retry.
    insert into perdure.streams values (
        _ref, _kind, _id, _number, _generation, _first + cardinality(_lines) - 1, _checksum,
        _status, _updated, _due, _summary
    ) on conflict (ref) do nothing;
    found := perdure.put(_number, _first, _commit, _lines, _hashes, _seqs);
    return 'done';
end $$;

create function perdure.remove(_ref bytea, _stamp text, _keep boolean)
returns text language plpgsql set enable_seqscan = off as $$
declare
    stamp text;
begin
    perform pg_advisory_xact_lock(hashtextextended(_ref::text, 0));
    select number || ':' || seq into stamp from perdure.streams where ref = _ref for update;
    if not found then return 'replaced'; end if;
    if stamp <> _stamp then return 'moved'; end if;
    perform perdure.retire(_ref, _keep), perdure.durably();
    return 'done';
end $$;

-- Turns and checkpoints decide no answer, so they wait for no flush.

create function perdure.take_turn(_ref bytea, _turn bigint, _ms bigint)
returns boolean language plpgsql
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    perform perdure.without_flush();
    update perdure.streams set turn = _turn, turn_ends = clock_timestamp() + _ms * interval '1 ms'
    where ref = _ref and (turn is null or turn = _turn or turn_ends < clock_timestamp());
    return found or not exists(select from perdure.streams where ref = _ref);
end $$;

create function perdure.end_turn(_ref bytea, _turn bigint) returns void language plpgsql
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    perform perdure.without_flush();
    update perdure.streams set turn = null where ref = _ref and turn = _turn;
end $$;

create function perdure.load_checkpoint(_ref bytea) returns bytea language plpgsql stable
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    return (
        select checkpoint from perdure.checkpoints
        where number = (select number from perdure.streams where ref = _ref)
    );
end $$;

-- The lock keeps a checkpoint from outliving a stream that is being erased.
create function perdure.save_checkpoint(_ref bytea, _generation text, _checkpoint bytea)
returns void language plpgsql
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    perform perdure.without_flush();
    insert into perdure.checkpoints
    select number, _checkpoint from perdure.streams
    where ref = _ref and generation = _generation for key share
    on conflict (number) do update set checkpoint = excluded.checkpoint;
end $$;

-- Leases. Only a takeover waits for a flush. The holder's first write flushes any other grant,
-- and one that a crash of the server undid before that has allowed nothing. Its fencing number
-- may then be drawn again, which is why the random token is checked with it.

-- Returns the lease as it then stands: the caller has it if the token is the caller's.
-- `_dead` is the token of a holder that the caller knows to be gone.
create function perdure.acquire(
    _ref bytea, _token bigint, _holder text, _ms bigint, _dead bigint
) returns text language plpgsql
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    lease perdure.leases;
    ignored text;
begin
    loop
        select * into lease from perdure.leases where ref = _ref;
        if not found then
            ignored := perdure.without_flush();
            -- One at a time, or a number drawn earlier could be granted later.
            perform pg_advisory_xact_lock(hashtextextended(_ref::text, 0));
            insert into perdure.leases values (
                _ref, nextval('perdure.fences'), _token, _holder, _ms * interval '1 ms',
                clock_timestamp()
            ) on conflict (ref) do nothing returning * into lease;
        elsif lease.token = _dead or perdure.expiry(lease) < clock_timestamp() then
            ignored := perdure.durably();
            update perdure.leases set fence = nextval('perdure.fences'), token = _token,
                holder = _holder, length = _ms * interval '1 ms', renewed = clock_timestamp()
            where ref = _ref and token = lease.token and renewed = lease.renewed
            returning * into lease;
        end if;
        exit when found;
    end loop;
    return concat_ws(' ', lease.fence, lease.token, lease.holder);
end $$;

create function perdure.renew(_refs bytea[], _tokens bigint[]) returns void language plpgsql
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    perform perdure.without_flush();
    update perdure.leases set renewed = clock_timestamp()
    where ref = any(_refs) and token = _tokens[array_position(_refs, ref)];
end $$;

create function perdure.release(_ref bytea, _token bigint) returns text language plpgsql
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    delete from perdure.leases where ref = _ref and token = _token;
    return perdure.without_flush();
end $$;

create function perdure.holder(_ref bytea) returns text language plpgsql
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    return (
        select holder from perdure.leases lease
        where ref = _ref and perdure.expiry(lease) >= clock_timestamp()
    );
end $$;
