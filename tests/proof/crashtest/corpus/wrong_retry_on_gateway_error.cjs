// Takes a 502 to mean that the credit was not made.
const fs = require("fs"), { PARKED, claim, own, send } = require("./shop.cjs");
const credit = () => send("/accounts/7", { add: 1200 }, { method: "PATCH" });

if (!fs.existsSync(own("receipt"))) {
  if (!claim("intent")) process.exit(PARKED);
  credit().catch((status) => (status === 502 ? credit() : process.exit(PARKED))).then(() => claim("receipt"));
}
