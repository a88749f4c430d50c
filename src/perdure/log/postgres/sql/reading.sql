-- The first row is the stream's number and "generation seq checksum". Then come about `_size`
-- bytes of lines from `_first` towards `_last`. There is no row at all if there is no such
-- stream, or if a position is given that is not in it. With `_or_checkpoint`, a stream that has a
-- checkpoint gives only that, in a row with no number.
create function perdure.read(
    _ref bytea, _generation text, _seq bigint, _checksum text,
    _first bigint, _last bigint, _size bigint, _or_checkpoint boolean,
    out n bigint, out data bytea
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
    if _or_checkpoint then
        select checkpoint into data from perdure.checkpoints where number = head.number;
        if found then return next; return; end if;
    elsif head.seq > _seq then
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

create function perdure.stamps(_kind text) returns setof bytea language sql stable as $$
    select convert_to(number || ':' || seq || ' ', 'UTF8') || id
    from perdure.streams where kind = _kind
$$;

create function perdure.cache_secret() returns bytea language sql stable as $$
    select uuid_send(secret) from perdure.cache
$$;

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
