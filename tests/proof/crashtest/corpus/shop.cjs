// What the Node programs share.
const fs = require("fs"), http = require("http");

exports.PARKED = 75;
exports.own = (name) => `${process.env.SUREFOOT_TRIAL_DIR}/${name}`;

exports.send = (path, body, { key, method = "POST", timeout } = {}) =>
  new Promise((resolve, reject) => {
    const request = http.request(process.env.SHOP_URL + path, { method, timeout, headers: key ? { "Idempotency-Key": key } : {} });
    request.on("timeout", () => request.destroy(new Error("timeout"))).on("error", reject);
    request.on("response", (reply) => (reply.resume().statusCode >= 500 ? reject : resolve)(reply.statusCode));
    request.end(JSON.stringify(body));
  });

// True for the one process that creates the file.
exports.claim = (name) => {
  try {
    fs.closeSync(fs.openSync(exports.own(name), "wx"));
    return true;
  } catch {
    return false;
  }
};
