-- Only a takeover waits for a flush. The holder's first write flushes any other grant,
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
            ignored := perdure.exclusively(_ref);
            insert into perdure.leases values (
                _ref, nextval('perdure.fences'), _token, _holder, _ms * interval '1 ms',
                clock_timestamp()
            ) on conflict (ref) do nothing returning * into lease;
        elsif lease.token = _dead or perdure.expiry(lease) < clock_timestamp() then
            ignored := perdure.durably();
            -- Unlike an update, a delete waits for the holder's writes in progress.
            with ended as (
                delete from perdure.leases
                where ref = _ref and token = lease.token and renewed = lease.renewed returning ref
            )
            insert into perdure.leases select
                _ref, nextval('perdure.fences'), _token, _holder, _ms * interval '1 ms',
                clock_timestamp()
            from ended returning * into lease;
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
    from unnest(_refs, _tokens) held (ref, token)
    where leases.ref = held.ref and leases.token = held.token;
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
