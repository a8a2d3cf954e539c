// One event is delivered twice, and each delivery makes its own key.
const { send } = require("./shop.cjs");
const deliver = (delivery) => send("/refunds", { order: "order-7", delivery }, { key: delivery });

deliver("first").then(() => deliver("second"));
