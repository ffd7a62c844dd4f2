/* Two brokers behind HAProxy, configured by docs/haproxy.cfg. */

#include "tests/support/http_client.h"

SANDBOX_SUITE(haproxy);

struct cluster {
        pid_t nodes[2];
        int node_ports[2];
        pid_t proxy;
        int port;
};

static void start_proxy(struct cluster *cluster) {
        cluster->proxy = process_start(
                "MCPOOL_BIND=127.0.0.1:%d MCPOOL_CERTIFICATE=proxy.pem MCPOOL_NODE_1=127.0.0.1:%d "
                "MCPOOL_NODE_2=127.0.0.1:%d exec haproxy -db -n 200 -f %s",
                cluster->port, cluster->node_ports[0], cluster->node_ports[1],
                get_source_path("docs/haproxy.cfg"));
        WAIT_UNTIL(port_is_open(cluster->port));
}

static struct cluster start_cluster(void) {
        struct cluster cluster = { .port = reserve_free_port() };

        require_command("haproxy");
        run_and_get_stdout(
                "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=proxy "
                "-addext subjectAltName=IP:127.0.0.1 -keyout proxy.pem.key -out proxy.pem");
        config_write("'mock':{'command':'mock_server'},'shared':{'command':'mock_server','pool':{'mode':'"
                     "shared'}}");
        file_write("tokens", ALICE);
        for (int i = 0; i < 2; i++) {
                cluster.node_ports[i] = reserve_free_port();
                cluster.nodes[i] =
                        daemon_start_after(format_string("export NODE=%d", i + 1),
                                           format_string("--socket \"$PWD/node%d\" --config config.json "
                                                         "--token-file tokens --listen 127.0.0.1:%d",
                                                         i + 1, cluster.node_ports[i]));
        }
        start_proxy(&cluster);
        return cluster;
}

static void assert_session_continued(json_object *session) {
        ASSERT_TEXT(get_json_string(session, "/node"), "2");
        ASSERT_EQUAL(get_array_length(session, "/errors"), 0);
        ASSERT_EQUAL(get_json_integer(session, "/count"), get_json_integer(session, "/calls"));
        cr_assert_geq(get_json_integer(session, "/calls"), 19);
}

/* A call in flight fails and is not retried. The next call gets status 404. */
static void assert_session_was_lost(json_object *session) {
        size_t error_count = get_array_length(session, "/errors");

        cr_assert(error_count == 1 || error_count == 2, "%s", get_json_source(session));
        ASSERT_EQUAL(get_json_integer(session, format_string("/errors/%zu", error_count - 1)), 404);
}

Test(haproxy, node_kill_under_load_loses_only_its_sessions) {
        struct cluster cluster = start_cluster();
        pid_t load_generator =
                process_start("TOKEN=" ALICE " NODE_EXTRA_CA_CERTS=proxy.pem exec node %s load sdk1 "
                              "https://127.0.0.1:%d/mcp/mock",
                              get_source_path("tests/fixtures/http_client.mjs"), cluster.port);
        size_t lost_count = 0;

        WAIT_UNTIL(file_exists("loaded") && mock_log_count("counter") > 50);
        daemon_kill(cluster.nodes[0]);
        file_touch("killed");
        ASSERT_EQUAL(process_wait(load_generator), 0);

        json_object *workers = parse_json(process_read_stdout(load_generator));
        for (size_t i = 0; i < get_array_length(workers, ""); i++) {
                json_object *sessions = get_json_value(workers, format_string("/%zu", i));
                bool was_lost = strcmp(get_json_string(sessions, "/0/node"), "1") == 0;

                ASSERT_EQUAL(get_array_length(sessions, ""), 1 + was_lost);
                if (was_lost)
                        assert_session_was_lost(get_json_value(sessions, "/0"));
                assert_session_continued(get_json_value(sessions, was_lost ? "/1" : "/0"));
                lost_count += was_lost;
        }
        cr_assert(lost_count > 0 && lost_count < get_array_length(workers, ""),
                  "%zu sessions were on the first node", lost_count);
        WAIT_UNTIL(count_alive(mock_list_servers()) == 0);
        WAIT_UNTIL(strstr(process_read_stdout(cluster.proxy), "node1 is DOWN"));
}

/* Returns a curl command that posts `body` through the proxy. */
static const char *format_curl_command(const struct cluster *cluster, const char *server, const char *flags,
                                       const char *body) {
        return format_string("curl -sS --noproxy '*' --cacert proxy.pem https://127.0.0.1:%d/mcp/%s %s "
                             "-H 'Authorization: Bearer " ALICE
                             "' -H 'Content-Type: application/json' -d '%s'",
                             cluster->port, server, flags, replace_single_quotes(format_string("%s", body)));
}

Test(haproxy, sessions_survive_proxy_restart) {
        struct cluster cluster = start_cluster();
        const char *session = run_and_get_stdout(
                "%s", format_curl_command(&cluster, "mock", "-o /dev/null -w %header{mcp-session-id}",
                                          INITIALIZE_LINE));
        const char *call =
                format_curl_command(&cluster, "mock", format_string("-H 'Mcp-Session-Id: %s'", session),
                                    CALL_LINE("1", "counter", "{}"));

        ASSERT_EQUAL(get_response_number(parse_json(run_and_get_stdout("%s", call))), 1);
        process_signal(cluster.proxy, SIGTERM);
        process_wait(cluster.proxy);
        start_proxy(&cluster);
        for (int count = 2; count <= 4; count++)
                ASSERT_EQUAL(get_response_number(parse_json(run_and_get_stdout("%s", call))), count);
}

static const char *format_modern_curl_command(const struct cluster *cluster, const char *arguments) {
        return format_curl_command(
                cluster, "shared",
                "-H 'MCP-Protocol-Version: 2026-07-28' -H 'Mcp-Method: tools/call' -H 'Mcp-Name: counter'",
                format_string("{'jsonrpc':'2.0','id':1,'method':'tools/"
                              "call','params':{'name':'counter','arguments':%s,"
                              "'_meta':{'io.modelcontextprotocol/protocolVersion':'2026-07-28',"
                              "'io.modelcontextprotocol/clientCapabilities':{}}}}",
                              arguments));
}

Test(haproxy, modern_client_stays_on_one_node_and_disconnect_cancels) {
        struct cluster cluster = start_cluster();

        for (int count = 1; count <= 4; count++)
                ASSERT_EQUAL(get_response_number(parse_json(
                                     run_and_get_stdout("%s", format_modern_curl_command(&cluster, "{}")))),
                             count);

        pid_t client = process_start("exec %s", format_modern_curl_command(&cluster, "{'after':'never'}"));
        mock_wait_for_message("never");
        process_signal(client, SIGKILL);
        mock_wait_for_message("notifications/cancelled");
}
