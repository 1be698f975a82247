#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cstdio>
#include <functional>
#include <map>

#include "client/cli/output.h"
#include "client/cli/self_test.h"
#include "client/process/settings.h"
#include "kernels/base/text.h"

namespace commd::cli {
namespace {

constexpr int kCheckFailed = 11;
constexpr const char* kExitCodes = R"(Exit codes:
  1 internal error      2 invalid argument    3 not found    4 conflict
  5 no daemon or GPU    6 out of memory       7 timeout      8 mismatch
  9 aborted            10 permission denied
 11 a doctor's check failed, or the daemon is draining

Example: commctl resize tp0 --max-tokens 8192)";

int exit_code(ErrorCode code) {
  return code == ErrorCode::kInternal ? 1 : static_cast<int>(code) + 2;
}

/// The one place where an error is shown. Returns the exit code.
int report(const Globals& globals, ErrorCode code, const std::string& message) {
  if (globals.json) {
    print_json(to_object({"error", "exit_code"}, {plain(message), number(exit_code(code))}), false,
               stderr);
  } else {
    fmt::print(stderr, "commctl: {}\n", message);
  }
  return exit_code(code);
}

/// CLI11's own range lets NaN through.
CLI::Validator seconds_from(double least) {
  return {[least](const std::string& text) -> std::string {
            constexpr double kDay = 86400;
            double value = 0;
            const char* end = text.data() + text.size();
            const auto parsed = std::from_chars(text.data(), end, value);
            if (parsed.ec == std::errc() && parsed.ptr == end && value >= least && value <= kDay)
              return "";
            return fmt::format("{} is not a number of seconds from {:g} to {:g}", quote(text),
                               least, kDay);
          },
          ""};
}

/// CLI11 would take 010 for octal, and clamp a number that overflows.
const CLI::Validator& decimal() {
  static const CLI::Validator validator(
      [](std::string& text) -> std::string {
        constexpr std::size_t kMaxDigits = 18;
        if (text.empty() || text.find_first_not_of("0123456789") != std::string::npos)
          return quote(text) + " is not a whole number";
        text.erase(0, std::min(text.find_first_not_of('0'), text.size() - 1));
        return text.size() > kMaxDigits ? text + " is too large" : "";
      },
      "");
  return validator;
}

template <class T>
CLI::Option* add_number(CLI::App& command, const char* flag, T& value, const char* help) {
  return command.add_option(flag, value, help)->transform(decimal());
}

template <class T>
void add_parsed(CLI::App& command, const char* flag, std::optional<T>& value,
                T (*parse)(std::string_view), const char* help) {
  command.add_option_function<std::string>(
      flag, [&value, parse](const std::string& text) { value = parse(text); }, help);
}

void add_size_flags(CLI::App& command, NewSizes& sizes, bool is_new = false) {
  add_number(command, "--max-tokens", sizes.max_tokens, "Tokens in the largest usual call")
      ->required(is_new);
  add_number(command, "--hidden", sizes.hidden, "Hidden size")->required(is_new);
  add_parsed(command, "--dtype", sizes.dtype, parse_dtype,
             "bfloat16, float16 or float32; at first, bfloat16");
  add_parsed(command, "--arena-bytes", sizes.arena_bytes, parse_bytes,
             "Room for zero-copy tensors, such as 512MiB; at first, a few of the largest");
  add_number(command, "--num-experts", sizes.num_experts, "For MoE: experts over all ranks");
  add_number(command, "--top-k", sizes.top_k, "For MoE: experts that a token chooses");
  add_parsed(command, "--role", sizes.role, parse_role, "For MoE: mixed, prefill or decode");
}

void add_spec_flags(CLI::App& command, SpecFlags& flags) {
  add_number(command, "--world-size", flags.world_size, "Number of ranks; at most 16 on a node")
      ->required();
  add_size_flags(command, flags.sizes, true);
  command.add_option("--launch", flags.launch, "auto, daemon or inline")->capture_default_str();
  add_number(command, "--nodes", flags.nodes, "How many daemons the ranks lie on");
  command.add_flag("--multicast", flags.options.multicast,
                   "Use NVLink multicast if a check allows it");
  command.add_flag("--no-peer-access", flags.no_peer_access, "Go over NCCL within a node too");
}

/// `force` says what --force does, or is null if there is no such flag.
CLI::App& add_change_flags(CLI::App& command, ChangeFlags& flags, const char* force) {
  if (force != nullptr) command.add_flag("--force", flags.force, force);
  command.add_flag("--dry-run", flags.dry_run, "Only show the bytes and workers affected");
  return command;
}

void add_bench_flags(CLI::App& command, BenchFlags& flags) {
  add_number(command, "--world-size", flags.world_size, "Number of ranks; by default, one a GPU")
      ->check(CLI::Range(1, kMaxRanks));
  add_number(command, "--hidden", flags.hidden, "Hidden size")->capture_default_str();
  add_number(command, "--tokens", flags.tokens, "Token counts; by default 1,16,128,512")
      ->delimiter(',');
  command.add_flag("--cutoff", flags.cutoff,
                   "Time both algorithms, from 1 to 512 tokens by default, and print the best "
                   "one_shot_max_bytes");
  command.add_option("--dtype", flags.dtype, "bfloat16, float16 or float32")->capture_default_str();
  command.add_option("--launch", flags.launches, "Launch modes")
      ->delimiter(',')
      ->transform(CLI::IsMember({"inline", "daemon"}, CLI::ignore_case))
      ->capture_default_str();
}

int run(int argc, char** argv, Globals& globals) {
  SpecFlags spec;
  NewSizes sizes;
  ChangeFlags change;
  BenchFlags bench_flags;
  HealthFlags health_flags;
  TopFlags top_flags;
  std::string name;
  std::string token;
  std::vector<std::string> devices;
  std::vector<int> ranks;
  int back = 0;
  bool force = false;
  bool all_namespaces = false;
  bool healthy = true;

  CLI::App app("Inspects and controls commd.", "commctl");
  app.set_version_flag("--version", COMMD_VERSION);
  app.add_flag("--json", globals.json, "Print JSON");
  app.add_option("--socket", globals.client.socket,
                 "The daemon's socket; by default, COMMD_SOCKET");
  app.add_option("--namespace", globals.client.name_space, "By default, COMMD_NAMESPACE");
  app.require_subcommand(1)->fallthrough()->footer(kExitCodes);

  std::map<const CLI::App*, std::function<void()>> actions;
  const auto command = [&](const char* word, const char* help, const char* example,
                           std::function<void()> action) -> CLI::App& {
    CLI::App* added =
        app.add_subcommand(word, help)->footer(fmt::format("Example: commctl {}{}", word, example));
    actions[added] = std::move(action);
    return *added;
  };
  const auto named = [&](CLI::App& added) -> CLI::App& {
    added.add_option("name", name, "The buffer's name or alias")->required();
    return added;
  };

  command("devices", "Show the daemon's devices", "", [&] { show_devices(globals); });
  command("list", "List buffers", " -A", [&] {
    list_buffers(globals, all_namespaces);
  }).add_flag("-A,--all-namespaces", all_namespaces, "Of every namespace");
  named(command("describe", "Show one buffer", " tp0", [&] { describe_buffer(globals, name); }));
  add_spec_flags(command("estimate", "Show the memory that a buffer would take",
                         " --world-size 8 --max-tokens 2048 --hidden 7168",
                         [&] { estimate_buffer(globals, spec); }),
                 spec);
  CLI::App& create = named(command("create", "Create a buffer that stays until it is destroyed",
                                   " tp0 --world-size 8 --max-tokens 2048 --hidden 7168",
                                   [&] { create_buffer(globals, name, spec, devices); }));
  add_spec_flags(create, spec);
  create.add_option("--devices", devices, "Each rank's device UUID; by default, in order")
      ->delimiter(',');
  create.add_flag("--elastic", spec.options.elastic,
                  "For MoE: ranks may come and go, up to the world size");
  create.add_flag("--mask-lost", spec.options.mask_lost, "Elastic, and a rank that dies is masked");
  create.add_flag("--shared-arenas", spec.options.shared_arenas,
                  "For MoE: workers map each other's arenas under daemon launch too");
  add_parsed(create, "--one-shot-max-bytes", spec.options.one_shot_max_bytes, parse_bytes,
             "The largest input that goes one-shot; `bench --cutoff` measures it");
  add_number(create, "--allowed-uids", spec.allowed_uids,
             "Other users who may see, join and change it")
      ->delimiter(',');
  add_size_flags(
      add_change_flags(named(command("resize", "Grow or shrink a buffer; its graphs stay valid",
                                     " tp0 --max-tokens 8192",
                                     [&] { resize_buffer(globals, name, sizes, change); })),
                       change, "Shrink though it spoils graphs or traffic"),
      sizes);
  add_change_flags(named(command("suspend", "Return a buffer's memory until it is resumed", " tp0",
                                 [&] { suspend_buffer(globals, name, change); })),
                   change, "Fail traffic that does not pause");
  add_change_flags(named(command("resume", "Give a suspended buffer its memory back", " tp0",
                                 [&] { resume_buffer(globals, name, change); })),
                   change, nullptr);
  add_change_flags(named(command("reset", "Clear a buffer's fault, and let replacement workers in",
                                 " tp0", [&] { reset_buffer(globals, name, token, change); })),
                   change, "Do not wait for a pause in its workers' calls")
      .add_option("--token", token, "If it spans nodes: a fresh join token, the same on each");
  CLI::App& maker = command("token", "Make a join token, on node 0 of a buffer that spans nodes",
                            " --nodes 2", [&] { make_token(globals, spec.nodes); });
  add_number(maker, "--nodes", spec.nodes, "How many")->required();
  const auto with_ranks = [&](CLI::App& added) -> CLI::App& {
    add_number(named(added), "ranks", ranks, "The ranks")->delimiter(',')->required();
    return added;
  };
  add_change_flags(
      with_ranks(command("admit", "Let waiting workers into an elastic buffer", " ep0 4 5 --force",
                         [&] { admit_ranks(globals, name, ranks, change); })),
      change, "Vouch that its workers are between two steps");
  with_ranks(command("mask", "Drop ranks from an elastic buffer at once; the rest go on", " ep0 3",
                     [&] { mask_ranks(globals, name, ranks); }));
  CLI::App& watch = command("watch", "Show buffers, then each change to them", " tp0",
                            [&] { watch_buffers(globals, name, all_namespaces); });
  watch.add_option("name", name, "Only this buffer");
  watch.add_flag("-A,--all-namespaces", all_namespaces, "Of every namespace");
  CLI::App& live = command("top", "Show memory, operation rates and slow ranks, live; q quits",
                           " -A --interval 2", [&] { top(globals, top_flags, all_namespaces); });
  live.add_flag("-A,--all-namespaces", all_namespaces, "Of every namespace");
  live.add_option("-d,--interval", top_flags.interval_s, "Seconds between looks")
      ->check(seconds_from(0.1))
      ->capture_default_str();
  add_number(live, "-n,--count", top_flags.count, "Print this many looks, and end");
  named(command("dump", "Show each rank's last operations, also after the buffer has gone", " tp0",
                [&] { dump_buffer(globals, name); }));
  add_number(named(command("trace", "Write the ranks' recent operations as a timeline for Perfetto",
                           " tp0 > trace.json", [&] { trace_buffer(globals, name, back); })),
             "--back", back, "Of the generation this many before the newest, as `dump` lists them");
  named(command("destroy", "Destroy a buffer", " tp0", [&] {
    destroy_buffer(globals, name, force);
  })).add_flag("--force", force, "Fail its workers instead of refusing");
  CLI::App& probe = command("health", "Succeed if the daemon is serving; for probes", " --wait 60",
                            [&] { healthy = health(globals, health_flags); });
  probe.add_option("--wait", health_flags.wait_s, "Seconds to wait for a daemon that is starting")
      ->check(seconds_from(0))
      ->capture_default_str();
  probe.add_option("--timeout", health_flags.timeout_s, "Seconds to wait for each answer")
      ->check(seconds_from(0.1))
      ->capture_default_str();
  command("doctor", "Check this node, with real transfers", "", [&] { healthy = doctor(globals); });
  add_bench_flags(command("bench", "Check and time all-reduce + residual + RMSNorm",
                          " --world-size 4 --tokens 1,128", [&] { bench(globals, bench_flags); }),
                  bench_flags);

  // The flag may come after a word that cannot be parsed.
  globals.json = std::count(argv, argv + argc, std::string_view("--json")) > 0;
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    const bool chosen = !app.get_subcommands().empty();
    const bool unknown = !chosen && !app.remaining().empty();
    return report(globals, ErrorCode::kInvalidArgument,
                  fmt::format("{}; see `commctl {}--help`",
                              unknown ? quote(app.remaining().front()) + " is not a subcommand"
                                      : plain(error.what()),
                              chosen ? app.get_subcommands().front()->get_name() + " " : ""));
  }
  globals.client.wait_s = 0;
  globals.client = client::with_defaults(globals.client);
  actions.at(app.get_subcommands().front())();
  return healthy ? EXIT_SUCCESS : kCheckFailed;
}

int run_and_report(int argc, char** argv) {
  Globals globals;
  try {
    const int status = run(argc, argv, globals);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) fail_errno("write the output");
    return status;
  } catch (const Error& error) {
    return report(globals, error.code(), error.what());
  }
}

}  // namespace
}  // namespace commd::cli

int main(int argc, char** argv) try {
  if (argc > 1 && std::string_view(argv[1]) == commd::cli::kRankCommand) {
    return commd::cli::self_test_rank_main({argv + 2, argv + argc});
  }
  return commd::cli::run_and_report(argc, argv);
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "commctl: %s\n", error.what()));
  return EXIT_FAILURE;
}
