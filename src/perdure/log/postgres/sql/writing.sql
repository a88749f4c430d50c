-- A write answers 'done', or why not: 'moved', 'replaced', 'wait' or 'fenced'.

-- The lock keeps a takeover waiting until the caller's write is committed. It lets a renewal pass,
-- which could otherwise deadlock with a batch of appends.
create function perdure.is_fenced(_lease bytea, _fence bigint, _token bigint)
returns boolean language plpgsql as $$
begin
    if _lease is null then return false; end if;
    perform from perdure.leases
    where ref = _lease and fence = _fence and token = _token for key share;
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
    if _hashes is not null then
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

-- It does the work of `is_fenced` and `put` in one statement, since starting one costs the most.
create function perdure.append(
    _ref bytea, _generation text, _seq bigint, _checksum text, _turn bigint,
    _lease bytea, _fence bigint, _token bigint,
    _commit bigint, _lines bytea[], _hashes bigint[], _seqs bigint[],
    _new_checksum text, _status text, _updated bigint, _due bigint, _summary bytea
) returns text language plpgsql
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    ignored text := perdure.durably();
    head record;
begin
    with moved as (
        update perdure.streams set seq = _seq + cardinality(_lines), checksum = _new_checksum,
            status = _status, updated = _updated, due = _due, summary = _summary, turn = null
        where ref = _ref and generation = _generation and seq = _seq and checksum = _checksum
            and (turn is null or turn = _turn or turn_ends < clock_timestamp())
            and (_lease is null or exists(
                select from perdure.leases
                where ref = _lease and fence = _fence and token = _token for key share
            ))
        returning number
    )
    insert into perdure.lines
    select number, _seq + generate_series(1, cardinality(_lines)), _commit, unnest(_lines)
    from moved;
    if found then
        if _hashes is not null then
            insert into perdure.keys
            select number, unnest(_hashes), unnest(_seqs) from perdure.streams where ref = _ref;
        end if;
        return 'done';
    end if;
    select number, generation, seq, checksum into head from perdure.streams where ref = _ref;
    return case
        when perdure.has_landed(head.number, _seq + 1, _commit) then 'done'
        when perdure.is_fenced(_lease, _fence, _token) then 'fenced'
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
        update perdure.cache set secret = gen_random_uuid();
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
    fenced boolean := perdure.is_fenced(_lease, _fence, _token);
    old record;
    ignored text;
begin
    ignored := perdure.exclusively(_ref);  -- there may be no row to lock
    select number, seq into old from perdure.streams where ref = _ref for update;
    if found and perdure.has_landed(old.number, 0, _commit) then return 'done'; end if;
    if fenced then return 'fenced'; end if;
    if old.number || ':' || old.seq is distinct from _stamp then return 'moved'; end if;
    if _number is not null then
        delete from perdure.aside where number = _number;
        if not found then return 'moved'; end if;
    end if;
    _number := coalesce(_number, nextval('perdure.numbers'));
    ignored := perdure.retire(_ref, _keep);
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
    perform perdure.exclusively(_ref);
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
