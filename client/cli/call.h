// What commctl's commands share in talking to the daemon.
#pragma once

#include "client/cli/activity.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/control/connection.h"

namespace commd::cli {

using client::Connection;
using Stub = Connection::Stub;

template <class Request, class Response, class Print>
Response call_and_print(const Globals& globals,
                        grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                     Response*),
                        const Request& request, Print print,
                        const std::string& doing = "Waiting for the daemon") {
  Response response = [&] {
    const Activity activity(doing);
    return Connection(globals.client.socket).call(method, request);
  }();
  globals.json ? print_json(response) : print(response);
  return response;
}

template <class Request>
Request request_for(const Globals& globals, const std::string& name) {
  Request request;
  request.mutable_key()->set_namespace_(globals.client.name_space);
  request.mutable_key()->set_name(name);
  return request;
}

}  // namespace commd::cli
