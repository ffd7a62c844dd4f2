/*
 * Models grant, release, client death and reclamation, as in broker/store/slot.c and reclaimer.c.
 *
 * Two workers race for two sessions on behalf of one client record, which is marked dead and then reused. An
 * epoch section is modelled by the guarantee of ck_epoch: a grace period ends only after each section that
 * was open at its start. With -DNO_GRACE the reclaimer sweeps immediately, and Spin finds a leaked session.
 */
#define WORKER_COUNT 2
#define SESSION_COUNT 2
#define GENERATION_COUNT 2

mtype = { IDLE, LEASED, DRAINING, LIVE, DEAD, FREE };

mtype client = LIVE;
byte generation = 1;
mtype state[SESSION_COUNT] = IDLE;
byte granted_to[SESSION_COUNT]; /* a generation; the real state word contains only the record's index */
byte holder_count[SESSION_COUNT];
bit in_section[WORKER_COUNT];
bit blocks_grace_period[WORKER_COUNT];

active [WORKER_COUNT] proctype worker() {
        byte session, expected_generation;
        bool has_session;
end:
        do
        :: !has_session ->
                atomic { select(session : 0 .. SESSION_COUNT - 1); expected_generation = generation }
                in_section[_pid] = 1;
                if
                :: client == LIVE && generation == expected_generation ->
                        atomic { /* the compare-and-swap */
                                if
                                :: state[session] == IDLE ->
                                        state[session] = LEASED;
                                        granted_to[session] = expected_generation;
                                        has_session = true;
                                        holder_count[session]++;
                                        assert(holder_count[session] == 1)
                                :: else
                                fi
                        }
                :: else
                fi;
                atomic { in_section[_pid] = 0; blocks_grace_period[_pid] = 0 }
        :: has_session && state[session] == LEASED -> /* a release, which may race with the sweep */
                atomic { if :: state[session] == LEASED -> state[session] = DRAINING :: else fi }
        :: has_session && state[session] == DRAINING ->
                atomic { state[session] = IDLE; granted_to[session] = 0; holder_count[session]--; has_session = false }
        od
}

active proctype reclaimer() {
        byte i;

        do
        :: generation > GENERATION_COUNT -> break
        :: else ->
                client = DEAD;
#ifndef NO_GRACE
                atomic { for (i : 0 .. WORKER_COUNT - 1) { blocks_grace_period[i] = in_section[i] } }
                for (i : 0 .. WORKER_COUNT - 1) { !blocks_grace_period[i] }
#endif
                for (i : 0 .. SESSION_COUNT - 1) {
                        atomic { if :: state[i] == LEASED -> state[i] = DRAINING :: else fi }
                }
                atomic { client = FREE; generation++ }
                client = LIVE
        od
}

/* No session is ever leased to a client that the reclaimer has swept. */
active proctype monitor() {
end:
        atomic {
                (state[0] == LEASED && granted_to[0] < generation) ||
                (state[1] == LEASED && granted_to[1] < generation) -> assert(false)
        }
}
