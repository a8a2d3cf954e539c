// Removes its intent at the end, so a second delivery starts anew.
const fs = require("fs"), { PARKED, claim, own, send } = require("./shop.cjs");

if (!claim("intent")) process.exit(PARKED);
send("/mail", { order: "order-7" }).then(() => fs.unlinkSync(own("intent")));
