#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <functional>
#include <map>

#include "client/cli/trial.h"
#include "client/settings.h"
#include "kernels/core/text.h"

namespace commd::cli {
namespace {

/// 1 is a failed `doctor` check or an unexpected error. The rest follow the order of ErrorCode.
int exit_code(ErrorCode code) {
  return code == ErrorCode::kInternal ? 1 : static_cast<int>(code) + 2;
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
CLI::Option* add_optional(CLI::App& command, const char* flag, std::optional<T>& value,
                          const char* help) {
  return command.add_option_function<T>(flag, [&value](const T& given) { value = given; }, help);
}

void add_moe_flags(CLI::App& command, MoeFlags& flags) {
  add_optional(command, "--num-experts", flags.num_experts, "For MoE: experts over all ranks")
      ->transform(decimal());
  add_optional(command, "--top-k", flags.top_k, "For MoE: experts that a token chooses")
      ->transform(decimal());
  add_optional(command, "--role", flags.role, "For MoE: mixed, prefill or decode");
}

void add_spec_flags(CLI::App& command, SpecFlags& flags) {
  command.add_option("--world-size", flags.world_size, "Number of ranks, 1 to 16")
      ->transform(decimal())
      ->required();
  command.add_option("--max-tokens", flags.max_tokens, "Tokens in the largest usual call")
      ->transform(decimal())
      ->required();
  command.add_option("--hidden", flags.hidden, "Hidden size")->transform(decimal())->required();
  command.add_option("--dtype", flags.dtype, "bfloat16, float16 or float32")->capture_default_str();
  command.add_option("--launch", flags.launch, "auto, daemon or inline")->capture_default_str();
  add_optional(command, "--arena-bytes", flags.arena_bytes,
               "Room for zero-copy tensors, such as 512MiB; by default, a few of the largest");
  add_moe_flags(command, flags.moe);
}

void add_size_flags(CLI::App& command, SizeFlags& flags) {
  add_optional(command, "--max-tokens", flags.max_tokens, "Tokens in the largest usual call")
      ->transform(decimal());
  add_optional(command, "--hidden", flags.hidden, "Hidden size")->transform(decimal());
  add_optional(command, "--dtype", flags.dtype, "bfloat16, float16 or float32");
  add_optional(command, "--arena-bytes", flags.arena_bytes,
               "Room for zero-copy tensors, such as 512MiB");
  add_moe_flags(command, flags.moe);
}

/// `force` says what --force does, or is null if there is no such flag.
CLI::App& add_change_flags(CLI::App& command, ChangeFlags& flags, const char* force) {
  if (force != nullptr) command.add_flag("--force", flags.force, force);
  command.add_flag("--dry-run", flags.dry_run, "Only show the bytes and workers affected");
  return command;
}

void add_bench_flags(CLI::App& command, BenchFlags& flags) {
  command.add_option("--world-size", flags.world_size, "Number of ranks; by default, one a GPU")
      ->transform(decimal())
      ->check(CLI::Range(1, kMaxRanks));
  command.add_option("--hidden", flags.hidden, "Hidden size")
      ->transform(decimal())
      ->capture_default_str();
  command.add_option("--tokens", flags.tokens, "Token counts; by default 1,16,128,512")
      ->delimiter(',')
      ->transform(decimal());
  command.add_flag("--cutoff", flags.cutoff,
                   "Time both algorithms, from 1 to 512 tokens by default, and print the best "
                   "one_shot_max_bytes");
  command.add_option("--dtype", flags.dtype, "bfloat16, float16 or float32")->capture_default_str();
  command.add_option("--launch", flags.launches, "Launch modes")
      ->delimiter(',')
      ->check(CLI::IsMember({"inline", "daemon"}))
      ->capture_default_str();
}

int run(int argc, char** argv) {
  Globals globals;
  SpecFlags spec;
  SizeFlags sizes;
  ChangeFlags change;
  BenchFlags bench_flags;
  std::string name;
  std::vector<std::string> devices;
  bool force = false;
  bool all_namespaces = false;
  bool healthy = true;

  CLI::App app("Inspects and controls commd.", "commctl");
  app.set_version_flag("--version", COMMD_VERSION);
  app.add_flag("--json", globals.json, "Print JSON");
  app.add_option("--socket", globals.client.socket,
                 "The daemon's socket; by default, COMMD_SOCKET");
  app.add_option("--namespace", globals.client.name_space, "By default, COMMD_NAMESPACE");
  app.require_subcommand(1)->fallthrough();

  std::map<const CLI::App*, std::function<void()>> actions;
  const auto command = [&](const char* word, const char* help, const char* example,
                           std::function<void()> action) -> CLI::App& {
    CLI::App* added =
        app.add_subcommand(word, help)->footer(fmt::format("Example: commctl {}{}", word, example));
    actions[added] = std::move(action);
    return *added;
  };
  const auto named = [&](CLI::App& added) -> CLI::App& {
    added.add_option("name", name, "The buffer's name")->required();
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
  add_optional(create, "--one-shot-max-bytes", spec.one_shot_max_bytes,
               "The largest input that goes one-shot; `bench --cutoff` measures it");
  create
      .add_option("--allowed-uids", spec.allowed_uids,
                  "Other users who may see, join and change it")
      ->delimiter(',')
      ->transform(decimal());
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
                                 " tp0", [&] { reset_buffer(globals, name, change); })),
                   change, "Do not wait for a pause in its workers' calls");
  CLI::App& watch = command("watch", "Show buffers, then each change to them", " tp0",
                            [&] { watch_buffers(globals, name, all_namespaces); });
  watch.add_option("name", name, "Only this buffer");
  watch.add_flag("-A,--all-namespaces", all_namespaces, "Of every namespace");
  named(command("dump", "Show each rank's last operations, also after the buffer has gone", " tp0",
                [&] { dump_buffer(globals, name); }));
  named(command("destroy", "Destroy a buffer", " tp0", [&] {
    destroy_buffer(globals, name, force);
  })).add_flag("--force", force, "Fail its workers instead of refusing");
  command("doctor", "Check this node, with real transfers", "", [&] { healthy = doctor(globals); });
  add_bench_flags(command("bench", "Check and time all-reduce + residual + RMSNorm",
                          " --world-size 4 --tokens 1,128", [&] { bench(globals, bench_flags); }),
                  bench_flags);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : exit_code(ErrorCode::kInvalidArgument);
  }
  globals.client = client::with_defaults(globals.client);
  actions.at(app.get_subcommands().front())();
  return healthy ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace
}  // namespace commd::cli

int main(int argc, char** argv) try {
  if (argc > 1 && std::string_view(argv[1]) == commd::cli::kRankCommand) {
    return commd::cli::trial_rank_main({argv + 2, argv + argc});
  }
  return commd::cli::run(argc, argv);
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "commctl: %s\n", error.what()));
  const auto* known = dynamic_cast<const commd::Error*>(&error);
  return known == nullptr ? EXIT_FAILURE : commd::cli::exit_code(known->code());
}
