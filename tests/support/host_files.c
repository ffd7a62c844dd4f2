#include "tests/support/host_files.h"

#include "common/buffer.h"
#include "tests/support/process.h"
#include "tests/support/sandbox.h"

const struct host_fixture host_fixtures[HOST_FIXTURE_COUNT] = {
        { "claude-code.json", ".claude.json", 2, true },
        { "claude_desktop_config.json", ".config/Claude/claude_desktop_config.json", 2, false },
        { "codex.toml", ".codex/config.toml", 4, true },
        { "cursor.json", ".cursor/mcp.json", 2, true },
        { "gemini.json", ".gemini/settings.json", 1, true },
        { "opencode.jsonc", "opencode.jsonc", 2, true },
        { "vscode.json", ".vscode/mcp.json", 2, false },
        { "windsurf.json", ".codeium/windsurf/mcp_config.json", 2, true },
        { "zed.json", ".config/zed/settings.json", 2, false },
};

const char *host_fixture_install(const struct host_fixture *fixture, enum file_format format) {
        static const char *const line_ends[FILE_FORMAT_COUNT] = { "\n", "\r\n", " \t\n\n" };
        CLEANUP(buffer_deinit) struct buffer text = {};
        const char *cursor =
                file_read(get_source_path(format_string("tests/fixtures/hosts/%s", fixture->name)));

        buffer_append(&text, format == FILE_FORMAT_WINDOWS ? SPAN("\xef\xbb\xbf") : SPAN_NONE);
        for (; *cursor; cursor++) {
                if (*cursor != '\n')
                        buffer_append(&text, (struct span){ cursor, 1 });
                else if (cursor[1] || format != FILE_FORMAT_EXTRA_WHITESPACE)
                        buffer_append(&text, span_from_string(line_ends[format]));
        }
        run_and_get_stdout("mkdir -p \"$(dirname %s)\"", fixture->path);
        file_write(fixture->path, "%s", buffer_to_string(&text));
        return file_read(fixture->path);
}
