#include <fcntl.h>
#include <sys/socket.h>

#include "bench/load/transport.h"

static void make_channel(int fds[2], bool uses_sockets) {
        if (uses_sockets)
                CHECK_SYSCALL(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds));
        else
                CHECK_SYSCALL(pipe2(fds, O_CLOEXEC));
}

static void stdio_open(struct client *client) {
        const struct target *target = &client->target;
        struct command command = target->transport_type == TRANSPORT_SHIM
                                         ? target_build_command(target, "run", COMMAND(nullptr))
                                         : target_get_server_command(target);
        int to_child[2], from_child[2];

        make_channel(to_child, target->uses_sockets);
        make_channel(from_child, target->uses_sockets);
        client->pid = process_start(&command, to_child[0], from_child[1]);
        client->output_fd = to_child[1];
        client->input.fd = from_child[0];
        close(to_child[0]);
        close(from_child[1]);
}

static void stdio_send(struct client *client, const struct outgoing_message *message) {
        buffer_clear(&client->prefix);
        client_write_prefix(client, message, &client->prefix);

        struct span line[] = { get_span_or_fail(&client->prefix), message->params, SPAN("}\n") };
        if (!write_parts(client->output_fd, line, ARRAY_SIZE(line)))
                fail("the server of client %u has closed its stdin", client->number);
}

static void stdio_receive(struct client *client) {
        struct span line;

        if (!stream_fill(&client->input))
                fail("the server of client %u has closed its stdout", client->number);
        while (stream_read_line(&client->input, &line))
                client_handle_message(client, line);
}

static void stdio_close(struct client *client) {
        client->output_fd = fd_close(client->output_fd);
        process_wait(client->pid);
}

const struct transport stdio_transport = {
        .open = stdio_open,
        .send = stdio_send,
        .receive = stdio_receive,
        .close = stdio_close,
};
